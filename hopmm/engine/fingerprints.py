"""Identifies a model in the files that hold its answers, wherever its folder lies."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hopmm.config.migrations import SEPARATE_IMAGES
from hopmm.media.archives import content_digests
from hopmm.models.remote.served import ServedModel

FP32_DIGITS = 12
_VALUES_A_TENSOR = 4096
_NAME_A_SOURCE = ('base', 'pretrained', 'tokenizer', 'checkpoint')
_SETTINGS_FILES = ('.json', '.jinja', '.model', '.txt')


def fingerprint_of(model: nn.Module, settings: Any, by_path: bool = False) -> str:
    """Hashes the settings and a strided sample of each tensor. A full 7B hash takes a minute.

    A local folder counts by its settings files, or `by_path`, as it did in the first releases.
    """
    if isinstance(model, ServedModel):
        settings = [settings, model.endpoint.identity]
    text = json.dumps(_as_hashed(settings, by_path), sort_keys=True, default=str)
    digest = hashlib.sha256(text.encode())
    for tensor in model.state_dict().values():
        values = tensor.flatten()[:: tensor.numel() // _VALUES_A_TENSOR | 1]
        digest.update(values.float().cpu().numpy().tobytes())
    return digest.hexdigest()[: FP32_DIGITS + 4 * has_bf16_weights(model)]


def has_bf16_weights(model: nn.Module) -> bool:
    return any(weight.dtype == torch.bfloat16 for weight in model.parameters())


def _as_hashed(settings: Any, by_path: bool, key: str = '') -> Any:
    """Leaves out the settings that each answer records for itself, where they matter to it."""
    if isinstance(settings, list | tuple):
        return [_as_hashed(each, by_path) for each in settings]
    if isinstance(settings, dict):
        return {
            key: _as_hashed(value, by_path, key)
            for key, value in settings.items()
            if key not in ('list_choices', *SEPARATE_IMAGES) and (key, value) != ('frame_label', '')
        }
    is_local = key in _NAME_A_SOURCE and isinstance(settings, str) and os.path.exists(settings)
    if by_path or not is_local:
        return settings
    files = sorted(str(f) for f in Path(settings).glob('[!.]*') if f.suffix in _SETTINGS_FILES)
    return list(content_digests(files if os.path.isdir(settings) else [settings]).values())

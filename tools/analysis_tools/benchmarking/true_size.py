"""Rewrites the parts of a config, to full size with random weights and no download."""

import inspect
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hopmm import models
from hopmm.config.components import build
from hopmm.models.tiny import base_without_weights, rewrite_parts, stage_model
from hopmm.models.vlm.base import Base
from hopmm.registry import MODELS

_KINDS = {
    'encoder': models.Encoder,
    'hint': models.Hint,
    'adapter': models.Adapter,
    'llm': models.LLM,
}


def without_weights(model_cfg: Mapping) -> dict[str, Any]:
    """Replaces pretrained weights with random ones, in the parts that architectures.json has."""
    return rewrite_parts(model_cfg, _without_weights)


@cache
def shipped_architectures() -> dict[str, dict[str, dict]]:
    """Maps a hub name and a kind of part to the config keys that replace `pretrained`."""
    return json.loads(Path(__file__).with_name('architectures.json').read_bytes())


def _without_weights(part: type, cfg: dict) -> dict:
    if issubclass(part, Base | models.VLMEncoder):
        return {**cfg, 'pretrained': base_without_weights(cfg['pretrained'])}
    default = inspect.signature(part).parameters.get('pretrained')
    source = cfg.get('pretrained', default and default.default)
    is_head = issubclass(
        part, models.DistilledAffinity | models.HeadSemantic | models.HeadSegmenter
    )
    if is_head and source and not Path(source).exists():
        return {**cfg, 'pretrained': None, 'architecture': _head_architecture(source)}
    shipped = shipped_architectures().get(source or '', {})
    for kind, base in _KINDS.items():
        if issubclass(part, base) and kind in shipped:
            return {**shipped[kind], **cfg, 'pretrained': None}
    if issubclass(part, models.FindingSource) and 'hint' in shipped:  # the same teacher
        return _source_without_weights(
            cfg, shipped['hint']['architecture'], shipped.get('findings')
        )
    return cfg


def _source_without_weights(cfg: dict, architecture: dict, kinds: dict | None) -> dict:
    """Rewrites a finding source. `kinds` has the model and processor types, if it needs them."""
    if kinds is not None:
        architecture = {**architecture, 'model_type': kinds['model_type']}
        cfg = {**cfg, 'processor': {**kinds['processor'], **(cfg.get('processor') or {})}}
    return {'architecture': architecture, **cfg, 'pretrained': None}


def _head_architecture(work_dir: str) -> dict:
    stage = stage_model(work_dir)
    if 'decoder' not in stage:
        return stage
    with torch.device('meta'):
        out_width = build(MODELS, without_weights(stage), 'model').decoder.out_width
    return {'decoder': stage['decoder'], 'out_width': out_width}

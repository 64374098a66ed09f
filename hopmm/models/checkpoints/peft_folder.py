"""Loads a LoRA folder in peft's format, which LLaMA-Factory and ms-swift also write."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hopmm.errors import UserError, first_line, import_extra, some_of
from hopmm.models.checkpoints.folder import shard_like
from hopmm.models.pretrained.hub import LORA_CONFIG
from hopmm.models.pretrained.modules import shape_mismatches

_WEIGHTS = 'adapter_model.safetensors'
# A LoRA may have been trained on the whole VLM, where the LLM's layers have a longer prefix.
_LLM_PREFIX = re.compile(
    r'^(base_model\.model\.)?(model\.)?(language_model\.|text_model\.)?(model\.)?'
)
# The settings that must match, each with its value for a file that leaves it out.
_SETTINGS: dict[str, object] = {
    'r': None,
    'lora_alpha': None,
    'use_rslora': False,
    'use_dora': False,
    'alpha_pattern': {},
}


def is_peft_folder(path: str) -> bool:
    return Path(path, LORA_CONFIG).is_file()


def load_peft_folder(path: str, model: nn.Module) -> None:
    """Loads the weights of a LoRA that peft saved into `model.llm`.

    Args:
        path: A folder with `adapter_config.json` and `adapter_model.safetensors`.
        model: A model whose LLM has a LoRA with the same settings.

    Raises:
        UserError: If a setting differs, or a tensor is missing, unexpected or of another shape.
            These are checked before any weight changes.
    """
    try:
        settings = json.loads(Path(path, LORA_CONFIG).read_bytes())
        # peft's load_peft_weights would look for a missing file on the Hub.
        stored = load_file(Path(path, _WEIGHTS))
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f'cannot read the LoRA in {path}: {first_line(error)}') from error
    lm = getattr(getattr(getattr(model, 'llm', None), 'lm', None), 'model', None)
    lora = getattr(lm, 'peft_config', {}).get('default')
    remedy = {key: settings[key] for key in (*_SETTINGS, 'target_modules') if settings.get(key)}
    if (
        lm is None
        or lora is None
        or any(getattr(lora, k) != settings.get(k, v) for k, v in _SETTINGS.items())
    ):
        raise UserError(f'{path} is a LoRA; set model.llm.lora={remedy}')

    def refuse(fault: str, names: Any) -> None:
        if names:
            raise UserError(
                f'{path} does not fit: {fault} {some_of(names)}; its settings are {remedy}'
            )

    peft = import_extra('peft', 'lora', 'lora')
    expected = peft.get_peft_model_state_dict(lm, save_embedding_layers=False)
    own, stored = _without_prefix(expected), _without_prefix(stored)
    # peft loads with strict=False, and would leave a missing tensor at its initial value.
    refuse('the LLM has no place for', stored.keys() - own.keys())
    refuse('it lacks', own.keys() - stored.keys())
    refuse('another shape in', shape_mismatches(stored, own))
    tensors = {name: stored[_LLM_PREFIX.sub('', name)] for name in expected}
    with lm.register_load_state_dict_pre_hook(_shard_for_fsdp):
        result = peft.set_peft_model_state_dict(lm, tensors)
    refuse('peft found no place for', result.unexpected_keys)


def _without_prefix(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_LLM_PREFIX.sub('', name): tensor for name, tensor in tensors.items()}


def _shard_for_fsdp(lm: nn.Module, tensors: dict[str, Tensor], *_: Any) -> None:
    """Shards each full tensor like its parameter, which peft does only with recent transformers."""
    for name, weight in lm.named_parameters():
        if name in tensors and not isinstance(tensors[name], DTensor):
            tensors[name] = shard_like(tensors[name], weight)

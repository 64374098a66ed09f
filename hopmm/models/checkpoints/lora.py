"""A LoRA folder as peft saves it, and so as LLaMA-Factory and ms-swift do."""

import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from hopmm.errors import UserError, first_line, some_of
from hopmm.models.checkpoints.shards import shard_like
from hopmm.models.pretrained.modules import shape_mismatches

_CONFIG, _WEIGHTS = 'adapter_config.json', 'adapter_model.safetensors'
_BEFORE_THE_LAYERS = re.compile(
    r'^base_model\.model\.(model\.)?(language_model\.|text_model\.)?(model\.)?'
)
_SETTINGS: dict[str, object] = {
    'r': None,
    'lora_alpha': None,
    'use_rslora': False,
    'use_dora': False,
    'alpha_pattern': {},
}


def is_peft_folder(path: str) -> bool:
    return Path(path, _CONFIG).is_file()


@torch.no_grad()
def load_peft_folder(path: str, model: nn.Module) -> None:
    """Into `model.llm`, which must have a LoRA of the same settings. Changes nothing otherwise."""
    try:
        settings, stored = (
            json.loads(Path(path, _CONFIG).read_bytes()),
            load_file(Path(path, _WEIGHTS)),
        )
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
    own = {
        _BEFORE_THE_LAYERS.sub('', f'base_model.model.{name}').replace('.default.', '.'): weight
        for name, weight in lm.named_parameters()
        if '.lora_' in name
    }
    stored = {_BEFORE_THE_LAYERS.sub('', name): tensor for name, tensor in stored.items()}
    for fault, names in {
        'the LLM has no place for': stored.keys() - own.keys(),
        'it lacks': own.keys() - stored.keys(),
        'another shape in': shape_mismatches(stored, own),
    }.items():
        if names:
            raise UserError(
                f'{path} does not fit: {fault} {some_of(names)}; its settings are {remedy}'
            )
    for name, tensor in stored.items():
        own[name].copy_(shard_like(tensor, own[name]))

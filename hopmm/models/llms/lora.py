"""Adds a LoRA to a loaded model in place, and merges it back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hopmm.errors import UserError, first_line
from hopmm.utils.extras import import_extra


def lora_config(settings: Mapping) -> Any:
    """Builds peft's `LoraConfig`, which by default targets every linear layer."""
    peft = import_extra('peft', 'lora', 'lora')
    try:
        return peft.LoraConfig(**{'target_modules': 'all-linear', **settings})
    except (TypeError, ValueError) as error:
        raise UserError(f'lora: {first_line(error)}') from error


def add_lora(lm: nn.Module, config: Any, part: str = 'llm') -> None:
    """Injects a LoRA with fp32 weights into `lm`. Errors name it as `model.<part>.lora`."""
    try:
        import_extra('peft', 'lora', 'lora').inject_adapter_in_model(config, lm)
    except (ImportError, ValueError) as error:
        raise UserError(f'model.{part}.lora: {first_line(error)}') from error
    for weight in lm.parameters():
        if weight.requires_grad:  # peft gives them the base's dtype, and bf16 loses small updates
            weight.data = weight.data.float()


@torch.no_grad()
def make_plain(lm: Any) -> None:
    """Undoes `quantize_nf4` and merges the LoRA, so that transformers alone can load the result."""
    for parent in list(lm.modules()):
        for name, layer in parent.named_children():
            base: Any = getattr(layer, 'base_layer', layer)
            if name == 'base_layer':
                continue
            if state := getattr(getattr(base, 'weight', None), 'quant_state', None):
                # The LoRA was trained against the quantized weights, so it is added to those.
                # peft's own merge would quantize the sum again.
                bnb = import_extra('bitsandbytes', 'lora', 'quantize')
                weight = bnb.functional.dequantize_4bit(base.weight.data, state)
                bias, base = (
                    base.bias,
                    nn.Linear(base.in_features, base.out_features, device='meta'),
                )
                delta = layer.get_delta_weight('default') if hasattr(layer, 'lora_A') else 0
                base.weight, base.bias = nn.Parameter((weight + delta).to(weight.dtype)), bias
            elif base is not layer:
                layer.merge()
            setattr(parent, name, base)
    for mark in ('peft_config', 'is_loaded_in_4bit'):
        vars(lm).pop(mark, None)

"""LoRA, NF4 and activation checkpointing, each applied to a loaded model in place."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hopmm.errors import UserError, first_line, import_extra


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
                bias = base.bias
                base = nn.Linear(base.in_features, base.out_features, device='meta')
                delta = layer.get_delta_weight('default') if hasattr(layer, 'lora_A') else 0
                base.weight, base.bias = nn.Parameter((weight + delta).to(weight.dtype)), bias
            elif base is not layer:
                layer.merge()
            setattr(parent, name, base)
    for mark in ('peft_config', 'is_loaded_in_4bit'):
        vars(lm).pop(mark, None)


def quantize_nf4(lm: Any, layers: nn.Module) -> None:
    """Replaces each linear layer in `layers`, the blocks of `lm`, with bitsandbytes' `Linear4bit`.

    bitsandbytes quantizes each weight when the model is next moved to a device.
    """
    # BitsAndBytesConfig does not fit here. It acts only inside from_pretrained, which a model with
    # random weights never calls, and which hopmm calls on the CPU, before the model moves to its
    # device. transformers' replace_with_bnb_linear alone would drop the loaded weights.
    four_bit = import_extra('bitsandbytes', 'lora', 'quantize').nn
    for parent in list(layers.modules()):
        for name, linear in parent.named_children():
            if type(linear) is nn.Linear:
                options = {'quant_type': 'nf4', 'compress_statistics': False}
                sizes = linear.in_features, linear.out_features
                packed = four_bit.Linear4bit(
                    *sizes, False, linear.weight.dtype, device='meta', **options
                )
                packed.weight = four_bit.Params4bit(
                    linear.weight.data, False, module=packed, **options
                )
                packed.bias = linear.bias
                # Otherwise validation on a CPU repacks the weights into a form that cannot train.
                packed.support_avx512bf16_for_cpu = False
                setattr(parent, name, packed)
    lm.is_loaded_in_4bit = True  # peft reads this flag to choose its 4-bit LoRA layers


def recompute_activations(layers: nn.Module) -> None:
    """Makes each of `layers` recompute its activations in the backward pass.

    transformers' own gradient checkpointing acts only in training mode, and a frozen LLM stays in
    eval mode.
    """
    for layer in layers.children():
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

"""Quantizes a loaded LLM to NF4 in place, for QLoRA."""

from typing import Any

from torch import nn

from hopmm.extras import import_extra


def quantize_nf4(lm: Any, layers: nn.Module) -> None:
    """bitsandbytes packs each weight when the model is next moved to a device."""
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
                # Or validating would repack the weights into a form that cannot train.
                packed.support_avx512bf16_for_cpu = False
                setattr(parent, name, packed)
    lm.is_loaded_in_4bit = True  # by which peft picks its layers

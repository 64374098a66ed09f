"""Quantizes a loaded LLM to NF4 in place, for QLoRA."""

from typing import Any

from torch import nn

from hopmm.utils.extras import import_extra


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

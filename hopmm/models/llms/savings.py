"""The former home of these functions, kept for programs that import them from here."""

from hopmm.models.llms.activation_checkpointing import recompute_activations
from hopmm.models.llms.lora import add_lora, lora_config, make_plain
from hopmm.models.llms.nf4 import quantize_nf4

__all__ = ['add_lora', 'lora_config', 'make_plain', 'quantize_nf4', 'recompute_activations']

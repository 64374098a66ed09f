"""Language models: their prompts, their passes and their decoding."""

from hopmm.models.llms.base import LLM, DecodingState
from hopmm.models.llms.causal_lm import HFCausalLM
from hopmm.models.llms.templates import TEMPLATES, Template
from hopmm.structures.sample import FRAME, Prompt

__all__ = ['FRAME', 'LLM', 'TEMPLATES', 'DecodingState', 'HFCausalLM', 'Prompt', 'Template']

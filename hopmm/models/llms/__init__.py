from hopmm.models.llms.base import LLM, DecodingState
from hopmm.models.llms.causal_lm import HFCausalLM
from hopmm.models.llms.qwen3_vl import Qwen3VLLM
from hopmm.models.llms.templates import TEMPLATES, Template
from hopmm.structures.prompt import FRAME, Prompt

__all__ = [
    'FRAME',
    'LLM',
    'TEMPLATES',
    'DecodingState',
    'HFCausalLM',
    'Prompt',
    'Qwen3VLLM',
    'Template',
]

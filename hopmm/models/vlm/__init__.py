"""Any vision-language model of transformers, divided into an encoder, an adapter and an LLM."""

from hopmm.models.vlm.adapter import VLMAdapter
from hopmm.models.vlm.base import Base
from hopmm.models.vlm.encoder import VLMEncoder
from hopmm.models.vlm.llm import VLMLanguageModel

__all__ = ['Base', 'VLMAdapter', 'VLMEncoder', 'VLMLanguageModel']

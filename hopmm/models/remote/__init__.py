"""The LLM in another process: vLLM, which gets each prompt as embeddings."""

from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.llm import RemoteLLM

__all__ = ['EngineClient', 'RemoteLLM']

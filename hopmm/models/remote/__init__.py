"""Runs the LLM in a vLLM server, which gets each prompt as embeddings."""

from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.llm import RemoteLLM

__all__ = ['EngineClient', 'RemoteLLM']

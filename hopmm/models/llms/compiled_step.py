"""A decoding step that `torch.compile` takes as one graph, on transformers' static cache."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from hopmm.models.llms.kv_cache import FixedRows, Prefilled
from hopmm.models.llms.passes import Passes

_CAPACITY_STEP = 256  # Prompts of similar length then share a cache and a CUDA graph.


class CompiledStep:
    """A compiled decoding step, with the static KV cache that it runs on.

    Args:
        config: The language model's config.
        options: Arguments of `torch.compile`.
    """

    def __init__(self, config: Any, options: Mapping[str, Any]) -> None:
        self._config, self._options = config, options
        self._logits = torch.compile(_logits, **options)
        self._cache: Any = None
        self._shape: tuple = ()
        self._active_state: Callable[[], FixedRows | None] = lambda: None

    def __reduce__(self) -> tuple:
        return type(self), (self._config, self._options)

    def start(self, prefilled: Prefilled, room: int) -> FixedRows:
        """Moves a prefill's keys and values into a static cache."""
        rows, length = prefilled.owners.shape
        needed = length + room * max(map(len, prefilled.members))
        capacity = -(-needed // _CAPACITY_STEP) * _CAPACITY_STEP
        first = prefilled.cache.layers[0].keys
        shape = rows, capacity, first.device, first.dtype, torch.is_inference_mode_enabled()
        # A CUDA graph is tied to the cache's addresses, so reuse the last cache if it is free.
        if shape != self._shape or self._active_state() is not None:
            self._cache, self._shape = transformers.StaticCache(self._config, capacity), shape
        self._cache.reset()
        for index, layer in enumerate(prefilled.cache.layers):
            self._cache.update(layer.keys, layer.values, index)
        state = FixedRows(prefilled._replace(cache=self._cache), room, capacity)
        self._active_state = weakref.ref(state)
        return state

    def __call__(self, passes: Passes, state: FixedRows, tokens: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return state.by_sample(self._logits(passes, state.cache, *state.advance(tokens)))


def _logits(passes: Passes, cache: Any, *inputs: Any) -> Tensor:
    return passes.decode(cache, *inputs)[0]

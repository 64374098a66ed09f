"""A decoding step that `torch.compile` takes as one graph, on transformers' static cache."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from hopmm.models.llms.kv_cache import FixedRows, Prefilled
from hopmm.models.llms.passes import Passes

_CAPACITY_STEP = 256  # Prompts of similar length then share a cache and a CUDA graph.
_KEPT_CACHES = 4  # Each takes GPU memory, and a new one means recording the graph again.


class CompiledStep:
    """A compiled decoding step, with the static KV caches that it runs on.

    Args:
        config: The language model's config.
        options: Arguments of `torch.compile`.
    """

    def __init__(self, config: Any, options: Mapping[str, Any]) -> None:
        self._config, self._options = config, options
        self._logits = torch.compile(_logits, **options)
        self._caches: dict[tuple, tuple[Any, weakref.ref]] = {}
        """For each recent shape, oldest first, its cache and the state that last used it."""

    def __reduce__(self) -> tuple:
        return type(self), (self._config, self._options)

    def start(self, prefilled: Prefilled, room: int) -> FixedRows:
        """Moves a prefill's keys and values into a static cache."""
        rows, length = prefilled.owners.shape
        needed = length + room * max(map(len, prefilled.members))
        capacity = -(-needed // _CAPACITY_STEP) * _CAPACITY_STEP
        first = prefilled.cache.layers[0].keys
        shape = rows, capacity, first.device, first.dtype, torch.is_inference_mode_enabled()
        # A CUDA graph is tied to a cache's addresses, so reuse this shape's cache if it is free.
        cache, last_state = self._caches.pop(shape, (None, lambda: None))
        if cache is None or last_state() is not None:
            cache = transformers.StaticCache(self._config, capacity)
        if len(self._caches) == _KEPT_CACHES:
            del self._caches[next(iter(self._caches))]
        cache.reset()
        for index, layer in enumerate(prefilled.cache.layers):
            cache.update(layer.keys, layer.values, index)
        state = FixedRows(prefilled._replace(cache=cache), room, capacity)
        self._caches[shape] = cache, weakref.ref(state)
        return state

    def __call__(self, passes: Passes, state: FixedRows, tokens: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return state.by_sample(self._logits(passes, state.cache, *state.advance(tokens)))


def _logits(passes: Passes, cache: Any, *inputs: Any) -> Tensor:
    return passes.decode(cache, *inputs)[0]

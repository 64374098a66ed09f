"""Tracks each sample's row, mask and position ids in the KV cache, and compiles the step on it.

B is the number of unfinished samples, R the number of rows in the cache, and S the number of
samples that share a row. The mask is built once for the longest answer, and each step slices it.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from hopmm.models.llms.base import DecodingState
from hopmm.models.llms.packing import PADDING, SHARED, as_bias, pad_rows
from hopmm.structures.tokens import to_device
from hopmm.utils.compat.transformers_versions import can_select_rows, select_cache_rows

_CAPACITY_STEP = 256  # Prompts of similar length then share a cache and a CUDA graph.
# A new cache means recording the CUDA graph again, but an idle one takes GPU memory.
_IDLE_CACHES, _IDLE_BYTES = 3, 2e9


class Prefilled(NamedTuple):
    """The result of a prefill pass."""

    logits: Tensor
    """`(B, V)`: the logits of each answer's first token."""
    cache: Any
    """The KV cache, of whichever transformers class the model uses."""
    prompt_lengths: list[int]
    positions: Tensor
    """`(..., B)`: the position ids of each sample's last token."""
    owners: Tensor
    """`(R, T)` on the host: the index of each cached token's sample, or `SHARED` or `PADDING`."""
    members: list[list[int]]
    """The indices of the samples in each row."""
    dtype: torch.dtype
    """The model's dtype."""


class CacheState(DecodingState):
    """A decoding state with a KV cache. `room` is the number of steps that may still follow."""

    def __init__(self, prefilled: Prefilled, room: int) -> None:
        super().__init__(prefilled.prompt_lengths)
        self.cache, self.positions, self.room = prefilled.cache, prefilled.positions, room
        self.length, self.device = prefilled.owners.shape[1], prefilled.positions.device

    def advance(self, tokens: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """Lays out the `(B,)` new tokens as the inputs of one step.

        Returns the `(R, S)` ids, the attention mask and the `(..., R, S)` position ids.
        """
        if not self.room:
            raise ValueError('the state has no room left; give `prefill` a larger max_new_tokens')
        self.room, self.positions = self.room - 1, self.positions + 1
        return self._lay_out(tokens)

    def by_sample(self, logits: Tensor) -> Tensor:
        """Gathers each sample's logits, from `(R, S, V)` to `(B, V)`."""
        raise NotImplementedError

    def keep(self, samples: Sequence[int]) -> None:
        """Drops all but `samples`, which are indices into the current batch."""
        self.positions = self.positions[..., to_device(samples, self.device)]

    def _lay_out(self, tokens: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        raise NotImplementedError


class OwnRows(CacheState):
    """One cache row for each sample, which works with any model.

    There is an attention mask only if a row is padded. If the cache cannot drop rows, those of
    finished samples stay, and their outputs are ignored.
    """

    def __init__(self, prefilled: Prefilled, room: int) -> None:
        super().__init__(prefilled, room)
        is_real = pad(prefilled.owners != PADDING, (0, room), value=True)
        self.mask = None if is_real.all() else to_device(is_real.long(), self.device)
        self._busy_rows: Tensor | None = None

    def by_sample(self, logits: Tensor) -> Tensor:
        return logits[:, -1] if self._busy_rows is None else logits[self._busy_rows, -1]

    def keep(self, samples: Sequence[int]) -> None:
        rows = to_device(samples, self.device)
        if can_select_rows(self.cache):
            super().keep(samples)
            self.cache = select_cache_rows(self.cache, rows)
            self.mask = None if self.mask is None else self.mask[rows]
        else:
            self._busy_rows = rows if self._busy_rows is None else self._busy_rows[rows]

    def _lay_out(self, tokens: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        self.length += 1
        if self._busy_rows is not None:
            idle = tokens.new_zeros(self.positions.shape[-1])
            tokens = idle.index_put((self._busy_rows,), tokens)
        mask = None if self.mask is None else self.mask[:, : self.length]
        return tokens[:, None], mask, self.positions[..., None]


class SharedRows(CacheState):
    """One cache row for each clip, for models that take a block attention mask.

    In each step, every sample of a clip appends one token to the clip's row.
    """

    def __init__(self, prefilled: Prefilled, room: int) -> None:
        super().__init__(prefilled, room)
        self.samples, self.dtype = list(range(len(prefilled.logits))), prefilled.dtype
        self._plan(prefilled.owners, prefilled.members)

    def by_sample(self, logits: Tensor) -> Tensor:
        return logits.flatten(0, 1)[self.slots]

    def keep(self, samples: Sequence[int]) -> None:
        super().keep(samples)
        self.samples = [self.samples[index] for index in samples]
        self._free_slots()

    def _lay_out(self, tokens: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        self.length += self.sources.shape[1]
        return tokens[self.sources], self._mask(), self.positions[..., self.sources]

    def _mask(self) -> Tensor:
        return self.bias[..., : self.length]

    def _free_slots(self) -> None:
        members = [[each for each in row if each in self.samples] for row in self.members]
        rows = [row for row, left in enumerate(members) if left]
        if len(rows) < len(members):
            self.cache = select_cache_rows(self.cache, to_device(rows, self.device))
        self._plan(self.owners[rows, : self.length], [members[row] for row in rows])

    def _plan(self, owners: Tensor, members: list[list[int]]) -> None:
        """Builds the mask for all remaining steps, each of which appends the same columns."""
        step = pad_rows(members)  # (R, S)
        self.members, self.owners = members, torch.cat([owners, step.repeat(1, self.room)], dim=1)
        keys, queries = (to_device(each, self.device) for each in (self.owners, step))
        is_seen = (keys[:, None] == SHARED) | (keys[:, None] == queries[..., None])
        self.bias = as_bias(is_seen, self.dtype)  # (R, 1, S, T)
        self._index_slots()

    def _index_slots(self) -> None:
        """Maps each of a step's `(R, S)` slots to its sample, and each sample to its slot."""
        step, index_of = pad_rows(self.members), {s: n for n, s in enumerate(self.samples)}
        sources = [[index_of.get(sample, 0) for sample in row] for row in step.tolist()]
        self.sources = to_device(sources, self.device)
        self.slots = to_device(list(map(step.flatten().tolist().index, self.samples)), self.device)


class FixedRows(SharedRows):
    """`SharedRows` on a static cache. Shapes are fixed, so a finished sample's slot is unused."""

    def __init__(self, prefilled: Prefilled, room: int, capacity: int) -> None:
        super().__init__(prefilled, room)
        self.bias = pad(self.bias, (0, capacity - self.bias.shape[-1]), value=-torch.inf)
        self._columns = torch.arange(capacity, device=self.device)

    def _mask(self) -> Tensor:
        return self.bias.masked_fill(self._columns >= self.length, -torch.inf)

    def _free_slots(self) -> None:
        self._index_slots()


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
        while len(self._caches) > _IDLE_CACHES or self._idle_bytes() > _IDLE_BYTES:
            del self._caches[next(iter(self._caches))]
        cache.reset()
        for index, layer in enumerate(prefilled.cache.layers):
            cache.update(layer.keys, layer.values, index)
        state = FixedRows(prefilled._replace(cache=cache), room, capacity)
        self._caches[shape] = cache, weakref.ref(state)
        return state

    def __call__(self, passes: Any, state: FixedRows, tokens: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return state.by_sample(self._logits(passes, state.cache, *state.advance(tokens)))

    def _idle_bytes(self) -> int:
        return sum(2 * x.keys.nbytes for cache, _ in self._caches.values() for x in cache.layers)


def _logits(passes: Any, cache: Any, *inputs: Any) -> Tensor:
    return passes.decode(cache, *inputs)[0]

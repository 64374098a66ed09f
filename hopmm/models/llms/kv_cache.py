"""Where each sample stands in a KV cache, from one decoding step to the next.

B counts the samples that are still being answered, R the cache's rows, and S the samples that
share a row. A mask is made once, for the longest answer, and each step takes a slice of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hopmm.compat.transformers_cache import can_select_rows, select_cache_rows
from hopmm.models.llms.base import DecodingState
from hopmm.models.llms.packing import PADDING, SHARED, as_bias, pad_rows
from hopmm.structures.transfer import to_device


class Prefilled(NamedTuple):
    logits: Tensor
    """(B, V)"""
    cache: Any
    """transformers' own, of whatever class the model has."""
    prompt_lengths: list[int]
    positions: Tensor
    """(..., B) The position ids of each sample's last token."""
    owners: Tensor
    """(R, T) on the host: each cached token's sample, or `SHARED` or `PADDING`."""
    members: list[list[int]]
    """Each row's samples."""
    dtype: torch.dtype
    """The model's."""


class CacheState(DecodingState):
    """`room` is how many steps may follow."""

    def __init__(self, prefilled: Prefilled, room: int) -> None:
        super().__init__(prefilled.prompt_lengths)
        self.cache, self.positions, self.room = prefilled.cache, prefilled.positions, room
        self.length, self.device = prefilled.owners.shape[1], prefilled.positions.device

    def advance(self, tokens: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """From (B,) tokens to a step's ids (R, S), attention mask and position ids (..., R, S)."""
        if not self.room:
            raise ValueError('the state has no room left; give `prefill` a larger max_new_tokens')
        self.room, self.positions = self.room - 1, self.positions + 1
        return self._lay_out(tokens)

    def by_sample(self, logits: Tensor) -> Tensor:
        """From (R, S, V) to (B, V)."""
        raise NotImplementedError

    def keep(self, samples: Sequence[int]) -> None:
        """Lets the others go. `samples` counts among the present ones."""
        self.positions = self.positions[..., to_device(samples, self.device)]

    def _lay_out(self, tokens: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        raise NotImplementedError


class OwnRows(CacheState):
    """For any model: each sample has a row, and a padding mask only if a row is padded.

    In a cache that cannot drop rows, those of finished samples idle.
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
            tokens = tokens.new_zeros(self.positions.shape[-1]).index_put(
                (self._busy_rows,), tokens
            )
        mask = None if self.mask is None else self.mask[:, : self.length]
        return tokens[:, None], mask, self.positions[..., None]


class SharedRows(CacheState):
    """For models that take a block mask: in each step, a row's samples each add a token to it."""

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
        """Makes the mask of all the steps to come, each of which appends the same columns."""
        step = pad_rows(members)  # (R, S)
        self.members, self.owners = members, torch.cat([owners, step.repeat(1, self.room)], dim=1)
        keys, queries = (to_device(each, self.device) for each in (self.owners, step))
        is_seen = (keys[:, None] == SHARED) | (keys[:, None] == queries[..., None])
        self.bias = as_bias(is_seen, self.dtype)  # (R, 1, S, T)
        self._index_slots()

    def _index_slots(self) -> None:
        """Which sample feeds each of a step's slots, and which slot is each sample's."""
        step, index_of = pad_rows(self.members), {s: n for n, s in enumerate(self.samples)}
        sources = [[index_of.get(sample, 0) for sample in row] for row in step.tolist()]
        self.sources = to_device(sources, self.device)
        self.slots = to_device(list(map(step.flatten().tolist().index, self.samples)), self.device)


class FixedRows(SharedRows):
    """`SharedRows` on a static cache. No shape ever changes, so a finished sample's slot idles."""

    def __init__(self, prefilled: Prefilled, room: int, capacity: int) -> None:
        super().__init__(prefilled, room)
        self.bias = pad(self.bias, (0, capacity - self.bias.shape[-1]), value=-torch.inf)
        self._columns = torch.arange(capacity, device=self.device)

    def _mask(self) -> Tensor:
        return self.bias.masked_fill(self._columns >= self.length, -torch.inf)

    def _free_slots(self) -> None:
        self._index_slots()

"""A frame's rows for several questions differ only in a few keys, such as the Question hint's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopmm.structures import Tokens

_FEW_KEYS = 128  # their attention weights are held in memory


class Repeats(NamedTuple):
    firsts: list[int]
    """A row of each kind."""
    kinds: list[int]
    """For each row, its place in `firsts`."""
    shared: list[Tokens]
    """The sources that repeat as the queries do, with the rows of `firsts`."""
    own: list[Tokens]


def find_repeats(queries: Tensor, sources: Sequence[Tokens]) -> Repeats | None:
    """Only in answering on a CPU. Equal rows may have unequal gradients, and a GPU would wait."""
    if queries.device.type != 'cpu' or torch.is_grad_enabled():
        return None
    firsts: list[int] = []
    kinds = []
    for row, values in enumerate(queries):
        equal = (kind for kind, first in enumerate(firsts) if queries[first].equal(values))
        kinds.append(next(equal, len(firsts)))
        if kinds[-1] == len(firsts):
            firsts.append(row)
    shared, own = [], []
    for source in sources:
        rows = source.values, source.mask
        if all(x[row].equal(x[firsts[kind]]) for row, kind in enumerate(kinds) for x in rows):
            shared.append(source.take(firsts))
        else:
            own.append(source)
    if len(firsts) == len(kinds) or sum(source.mask.shape[1] for source in own) > _FEW_KEYS:
        return None
    has_keys = shared and torch.cat([source.mask for source in shared], dim=1).any(dim=1).all()
    return Repeats(firsts, kinds, shared, own) if has_keys else None

"""Finds the attention work that can be shared between several questions about one frame.

Such rows have the same queries, and differ in only a few keys, such as the Question hint's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopmm.structures import Tokens

_FEW_KEYS = 128  # the limit on unshared keys, whose attention weights are held in memory


class Repeats(NamedTuple):
    """A batch's rows, grouped by equal queries."""

    firsts: list[int]
    """The first row of each group."""
    kinds: list[int]
    """For each row, its group's index in `firsts`."""
    shared: list[Tokens]
    """The sources that are equal within each group, with only the rows in `firsts`."""
    own: list[Tokens]
    """The other sources, with all their rows."""


def find_repeats(queries: Tensor, sources: Sequence[Tokens]) -> Repeats | None:
    """Groups the rows with equal queries, or returns None if there is no work to share.

    It applies only to inference on a CPU. In training, equal rows may have different gradients, and
    on a GPU the comparison would force a sync.
    """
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

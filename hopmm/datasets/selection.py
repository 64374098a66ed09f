"""Selects part of a dataset, by drive or as a fraction of its clips."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from hopmm.errors import UserError, some_of

_Unit = TypeVar('_Unit', bound=Hashable)


class DriveFilter:
    """Keeps the rows of `drives` (by default all), except those of `without_drives`."""

    def __init__(self, drives: Sequence[str] | None, without_drives: Sequence[str] | None) -> None:
        self.wanted, self.unwanted = _as_set(drives), _as_set(without_drives)
        self.seen: set[str] = set()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DriveFilter) and vars(self) == vars(other)

    def keeps(self, drive: str | None) -> bool:
        if drive is not None:
            self.seen.add(drive)
        return drive not in self.unwanted and (not self.wanted or drive in self.wanted)

    def check_names(self, where: str) -> None:
        """Raises for a drive that no row has, since a misspelt one would stay in training."""
        if unknown := (self.wanted | self.unwanted) - self.seen:
            raise UserError(
                f'{where} has no drive {some_of(unknown)}; it has {some_of(self.seen, 8) or "none"}'
            )


def draw_share(clips: Sequence[Hashable], share: float, seed: int, without: float = 0) -> list[int]:
    """Returns the rows of a random `share` of the clips, minus those of the share `without`.

    With the same seed, a smaller share is a subset of a larger one.
    """
    order = shuffled(clips, seed)
    start, end = (max(round(part * len(order)), int(part > 0)) for part in (without, share))
    if start >= end:
        raise UserError(f'without_share={without} leaves none of the {end} clip(s)')
    drawn = set(order[start:end])
    return [row for row, clip in enumerate(clips) if clip in drawn]


def shuffled(units: Sequence[_Unit], seed: int) -> list[_Unit]:
    """Returns each distinct unit once, in a random order."""
    distinct = list(dict.fromkeys(units))
    # RandomState, because numpy keeps its stream the same from version to version.
    return [distinct[index] for index in np.random.RandomState(seed).permutation(len(distinct))]


def _as_set(names: Sequence[str] | None) -> set[str]:
    return set(map(str, names if isinstance(names, list | tuple) else [names])) if names else set()

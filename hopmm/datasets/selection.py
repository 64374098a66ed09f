"""Selects part of a dataset: some drives, a share of its clips, or a holdout for validation."""

import math
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from hopmm.errors import UserError, some_of
from hopmm.readers import Record
from hopmm.readers.groups import link, natural_order, number_groups

_Unit = TypeVar('_Unit', bound=Hashable)
_LARGEST_GROUP = 0.25  # of the rows; training cannot spare a larger one
_GAP_CLIPS = 10
_GAP_SECONDS = 5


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


class Holdout(NamedTuple):
    validation: set[int]
    gap: set[int]
    """The rows next to a block of time, which neither training nor validation gets."""


def hold_out(records: Sequence[Record], share: float, seed: int) -> Holdout:
    """Draws whole groups with about this share of the rows, or with few groups a block of time.

    Nothing is held out if the block and its gap would take most of the training rows.
    """
    groups, wanted = number_groups(records, with_copies=True), share * len(records)
    sizes, order = Counter(groups), shuffled(groups, seed)
    largest = min(max(_LARGEST_GROUP, 1.5 * share) * len(records), len(records) - 1)
    small = [group for group in order if sizes[group] <= largest]
    if sum(sizes[group] for group in small) >= wanted / 2:
        return Holdout(_take(small, groups, wanted), set())

    clips = link(records, lambda record: [record.footage] if record.footage.files else [])
    rank = {group: place for place, group in enumerate(order)}
    rows = sorted(range(len(records)), key=lambda row: _time_of(records[row]), reverse=True)
    latest_first = sorted(rows, key=lambda row: rank[groups[row]])
    block = _take(dict.fromkeys(clips[row] for row in latest_first), clips, wanted)

    cut_groups = {groups[row] for row in block}
    earlier = [row for row in latest_first if groups[row] in cut_groups and row not in block]
    width = min(len({clips[row] for row in block}), _GAP_CLIPS)
    near = [*dict.fromkeys(clips[row] for row in earlier)][:width]
    near += [clips[row] for row in _touching(records, block, earlier)]
    gap = set(earlier) & _rows_of(set(near), clips)
    if len(records) - len(block) - len(gap) <= (len(records) - wanted) / 2:
        return Holdout(set(), set())
    return Holdout(block, gap)


def _as_set(names: Sequence[str] | None) -> set[str]:
    return set(map(str, names if isinstance(names, list | tuple) else [names])) if names else set()


def _take(order: Iterable[int], units: Sequence[int], wanted: float) -> set[int]:
    """Returns the rows of the first units, as near to `wanted` as they come and over half."""
    sizes, taken, total = Counter(units), set[int](), 0
    for unit in order:
        if total > wanted / 2 and total + sizes[unit] / 2 > wanted:
            break
        taken.add(unit)
        total += sizes[unit]
    return _rows_of(taken, units)


def _rows_of(chosen: set[int], units: Sequence[int]) -> set[int]:
    return {row for row, unit in enumerate(units) if unit in chosen}


def _touching(records: Sequence[Record], block: set[int], rows: Iterable[int]) -> Iterable[int]:
    """Yields the rows that share an image with the block, or end too close to it in a video."""
    starts: dict[str, float] = {}
    for footage in (records[row].footage for row in block):
        for file in footage.files:
            starts[file] = min(starts.get(file, math.inf), footage.start or 0)
    for row in rows:
        end = (records[row].footage.end or math.inf) + _GAP_SECONDS
        if any(end > starts.get(file, math.inf) for file in records[row].footage.files):
            yield row


def _time_of(record: Record) -> tuple:
    """Orders clips in time. The longest number in a file's name is taken to count up with it.

    The path comes last, so that several cameras' views of one moment stay together.
    """
    path = next(iter(record.footage.files), '')
    stem = os.path.splitext(os.path.basename(path))[0]
    number = max(re.findall(r'[0-9]+', stem)[::-1], key=len, default='0')
    return int(number), record.footage.start or 0, natural_order(path)

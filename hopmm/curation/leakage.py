import math
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from hopmm.curation.inventory import Inventory
from hopmm.readers import Problem, Record


class Leak(NamedTuple):
    kind: str
    """`frame`, `clip` or `drive`."""
    name: str
    here: Record
    there: Record

    def as_problem(self) -> Problem:
        cause = f'leakage: the {self.kind} {self.name} is also in {self.there.origin}'
        return Problem(self.here.origin, cause)


def find_leaks(here: Inventory, there: Inventory) -> Iterator[Leak]:
    """Yields each drive, clip and frame that is in both files, with its first row in each."""
    for kind in ('drive', 'clip'):
        for name, *pair in _shared(here, there, lambda _, r, kind=kind: [getattr(r, kind)]):
            yield Leak(kind, name, *pair)
    yield from _overlapping_stretches(here, there)
    for digest, *pair in _shared(here, there, lambda side, r: side.frames.get(r.footage, ())):
        footage = pair[0].footage
        position = here.frames[footage].index(digest)
        name = f'{position + 1} of {footage.video}' if footage.video else footage.images[position]
        yield Leak('frame', name, *pair)


def _shared(
    here: Inventory, there: Inventory, keys_of: Callable[..., Iterable[Hashable]]
) -> Iterator[tuple]:
    first_here, first_there = (
        {key: record for record in reversed(side.records) for key in keys_of(side, record) if key}
        for side in (here, there)
    )
    for key in reversed(first_here):
        if key in first_there:
            yield key, first_here[key], first_there[key]


def _overlapping_stretches(here: Inventory, there: Inventory) -> Iterator[Leak]:
    """Finds overlapping segments of the same video file, whatever their clip names are."""
    others, stretches = _by_video(there), _by_video(here)
    for video, records in stretches.items():
        by_start = sorted(others.get(video, ()), key=_start)
        # If any of the first n segments overlaps a given one, the one that ends last does.
        last_to_end = list(accumulate(by_start, partial(max, key=_end)))
        for record in records:
            earlier = bisect_left(by_start, _end(record), key=_start)
            if not earlier or _end(other := last_to_end[earlier - 1]) <= _start(record):
                continue
            if record.clip is None or record.clip != other.clip:
                yield Leak('clip', f'{video} from {_start(record):g} s', record, other)


def _by_video(side: Inventory) -> dict[str, list[Record]]:
    """Groups the records by video file, keeping only the first record of each segment."""
    first: dict[Hashable, Record] = {}
    videos, real_path = defaultdict(list), cache(os.path.realpath)
    for record in side.records:
        if record.footage.video and first.setdefault(record.footage, record) is record:
            videos[real_path(record.footage.video)].append(record)
    return videos


def _start(record: Record) -> float:
    return record.footage.start or 0


def _end(record: Record) -> float:
    return record.footage.end or math.inf

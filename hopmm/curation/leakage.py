import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from hopmm.curation.inventory import Inventory
from hopmm.media import Footage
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
    """Each drive, clip and frame that both have, with its first row on each side."""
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
    """Of one video file, whatever the tables call them."""
    stretches = defaultdict(list)
    for video, other in _videos(there):
        stretches[video].append(other)
    for video, record in _videos(here):
        for other in stretches[video]:
            if _overlap(record.footage, other.footage):
                if record.clip is None or record.clip != other.clip:
                    yield Leak(
                        'clip', f'{video} from {record.footage.start or 0:g} s', record, other
                    )
                break


def _videos(side: Inventory) -> list[tuple[str, Record]]:
    first = {record.footage: record for record in reversed(side.records)}
    return [(os.path.realpath(clip.video), first[clip]) for clip in reversed(first) if clip.video]


def _overlap(a: Footage, b: Footage) -> bool:
    return max(a.start or 0, b.start or 0) < min(a.end or math.inf, b.end or math.inf)

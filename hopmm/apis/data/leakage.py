import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from hopmm.apis.data.inventory import Inventory
from hopmm.readers import Problem, Record
from hopmm.readers.groups import group_of


class Leak(NamedTuple):
    kind: str
    """`frame`, `clip`, `video` or `drive`."""
    name: str
    here: Record
    there: Record

    def as_problem(self) -> Problem:
        cause = f'leakage: the {self.kind} {self.name} is also in {self.there.origin}'
        return Problem(self.here.origin, cause)


def find_leaks(here: Inventory, there: Inventory) -> Iterator[Leak]:
    """Yields each drive, clip, video and frame that both files have, with its first rows."""
    for name, *pair in _shared(here, there, lambda _, r: [group_of(r)[0] == 'drive' and r.drive]):
        yield Leak('drive', name, *pair)
    for name, *pair in _shared(here, there, lambda _, r: [r.clip]):
        yield Leak('clip', name, *pair)
    real_path = cache(lambda video: video and os.path.realpath(video))
    for name, *pair in _shared(here, there, lambda _, r: [real_path(r.footage.video)]):
        yield Leak('video', name, *pair)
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

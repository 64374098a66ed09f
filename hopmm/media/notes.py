"""Notes on files that can be read, but perhaps not as their owner expects."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hopmm.errors import HopmmWarning

Notes = list[tuple[str, str]]
"""Pairs of a description, in the plural, and a file that it applies to."""

_MOST_NAMED = 10  # files named per kind of note; a note may apply to a whole data set
_named: dict[str, set[str]] = defaultdict(set)
_collected: ContextVar[Notes | None] = ContextVar('media_notes', default=None)


def note(kind: str, file: str) -> None:
    """Warns about a file, or records the note if this thread is inside `collect_notes`."""
    if (notes := _collected.get()) is not None:
        notes.append((kind, file))
        return
    if len(_named[kind]) < _MOST_NAMED:
        _named[kind].add(file)
    which = file if file in _named[kind] else 'there are more, which `hopmm data check` counts'
    warnings.warn(f'{kind}: {which}', HopmmWarning, stacklevel=1)  # Python shows each text once


@contextmanager
def collect_notes() -> Iterator[Notes]:
    notes: Notes = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)

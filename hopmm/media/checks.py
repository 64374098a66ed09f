"""How decoding refuses a file, or notes one that may not be read as its owner expects."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hopmm.errors import HopmmWarning, UserError, first_line
from hopmm.utils.limits import MAX_CLIP_PIXELS, MAX_PIXELS, MAX_SIDE

Notes = list[tuple[str, str]]
"""Pairs of a description, in the plural, and a file that it applies to."""

_MOST_NAMED = 10  # files named per kind of note; a note may apply to a whole data set
_named: dict[str, set[str]] = defaultdict(set)
_collected: ContextVar[Notes | None] = ContextVar('media_notes', default=None)


@contextmanager
def decoder_errors(prefix: str = '') -> Iterator[None]:
    """Turns any exception into a `UserError`: on a damaged file, decoders raise all kinds."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, 'strerror', None) or first_line(error)
        raise UserError(f'{prefix}{cause}') from error


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise UserError(
            f'{width} x {height} pixels, and the limit is {MAX_PIXELS:,} with {MAX_SIDE:,} a side; '
            'scale it down'
        )


def check_clip_size(frames: int, pixels: int, clip: str = 'the clip') -> None:
    if pixels > MAX_CLIP_PIXELS:
        raise UserError(
            f'{clip} has {pixels:,} pixels in {frames} frames, and the limit is '
            f'{MAX_CLIP_PIXELS:,}; scale them down, or take fewer'
        )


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

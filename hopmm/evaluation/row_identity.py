"""Checks that a prediction is about the row that has its id, which sorting a table may change."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

from hopmm.errors import UserError
from hopmm.evaluation.accuracy import normalise
from hopmm.readers import Record
from hopmm.readers.choices import choices_in
from hopmm.readers.digests import choices_as_asked, row_digest
from hopmm.readers.labels import is_labels

_FOLDERS = 3  # enough to tell drive/camera/0.jpg from the others


def place_of(record: Record) -> dict[str, Any]:
    """Returns `file`, `start` and `end` for a prediction, which hold when the data moves."""
    footage = record.footage
    file = '/'.join(_parts(footage.files[0])[-_FOLDERS - 1 :]) if footage.files else None
    place = {'file': file, 'start': footage.start, 'end': footage.end}
    return {key: value for key, value in place.items() if value}


def are_ambiguous(predictions: Mapping[str, Mapping], records: Sequence[Record]) -> bool:
    """Whether the predictions' columns fit two rows that have different references."""
    given = {key for cells in predictions.values() for key, cell in cells.items() if cell}
    if 'input' in given:  # a digest of the whole row
        return False
    seen: dict[Hashable, Sequence[str]] = {}
    for record in records:
        own = {'question': record.question, **place_of(record)}
        key = tuple(own.get(name) for name in ('question', 'file', 'start', 'end') if name in given)
        if seen.setdefault(key, record.references) != record.references:
            return True
    return False


def misplaced(predictions: Mapping[str, Mapping], records: Sequence[Record]) -> Iterator[str]:
    """Yields the ids whose prediction, given as its cells, is about another question or clip."""
    files = {_parts(record.footage.files[0]) for record in records if record.footage.files}
    # Compare no more of a path than tells the references' files apart.
    depths = range(1, _FOLDERS + 2)
    depth = max(depths, key=lambda depth: len({parts[-depth:] for parts in files}))
    has_digests = any('input' in cells for cells in predictions.values())
    digests = {record.id: _digests_of(record) for record in records if has_digests}
    known = set().union(*digests.values())
    for record in records:
        cells = predictions.get(record.id, {})
        question, digest = normalise(str(cells.get('question') or '')), str(cells.get('input'))
        if (
            (question and normalise(record.question) not in question)  # it may be a whole prompt
            or (digest in known and digest not in digests[record.id])
            or _shows_another_clip(cells, record, depth)
        ):
            yield record.id


def _digests_of(record: Record) -> set[str]:
    """Returns what `hopmm test` may have written as `input`. None fits once the data has moved."""
    forms: list[list] = [[]]
    with suppress(UserError):
        if choices := choices_in(record.fields):
            forms += [choices_as_asked(choices, listed) for listed in (False, True)]
    return {row_digest(record, *more) for more in forms}


def _shows_another_clip(cells: Any, record: Record, depth: int) -> bool:
    footage = record.footage
    if not (footage.files and isinstance(file := cells.get('file'), str) and file):
        return False
    pairs = zip(_parts(file)[::-1][:depth], _parts(footage.files[0])[::-1], strict=False)
    # `hopmm label` writes the real end of a clip that has none, or that outlasts its video.
    has_end = footage.end and cells.get('end') and not is_labels(cells)
    times = {'start': footage.start, **({'end': footage.end} if has_end else {})}
    return any(a != b for a, b in pairs) or any(_differs(cells.get(k), v) for k, v in times.items())


def _differs(cell: Any, seconds: float | None) -> bool:
    with suppress(ValueError):  # such as 1:30, from another program
        return abs(float(str(cell or 0).replace(',', '.')) - (seconds or 0)) > 0.01
    return False


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in PureWindowsPath(path).parts if part not in ('..', '\\'))

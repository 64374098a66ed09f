"""Checks that a prediction is about the row that has its id, which sorting a table may change."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from hopmm.evaluation.accuracy import normalise
from hopmm.readers import Record
from hopmm.readers.versions import first_row_digest

_FOLDERS = 3  # enough to tell drive/camera/0.jpg from the others


def place_of(record: Record) -> dict[str, Any]:
    """Returns the keys `file` and `start` for a prediction, which hold when the data moves."""
    if not record.footage.files:
        return {}
    start = {'start': record.footage.start} if record.footage.start else {}
    return {'file': '/'.join(_parts(record.footage.files[0])[-_FOLDERS - 1 :]), **start}


def says_its_row(cells: Mapping[str, Any]) -> bool:
    return bool(cells.get('question') or cells.get('file'))


def misplaced(predictions: Mapping[str, Mapping], records: Sequence[Record]) -> Iterator[str]:
    """Yields the ids whose prediction, given as its cells, is about another question or clip."""
    files = {_parts(record.footage.files[0]) for record in records if record.footage.files}
    # Compare no more of a path than tells the references' files apart.
    depths = range(1, _FOLDERS + 2)
    depth = max(depths, key=lambda depth: len({parts[-depth:] for parts in files}))
    # Version 1 of `hopmm test` wrote no `file`, but a digest that holds until the data moves.
    needs_digests = any('input' in cells and 'file' not in cells for cells in predictions.values())
    digests = {record.id: first_row_digest(record) for record in records if needs_digests}
    known = set(digests.values())
    for record in records:
        cells = predictions.get(record.id, {})
        question, digest = normalise(str(cells.get('question') or '')), str(cells.get('input'))
        if (
            (question and normalise(record.question) not in question)  # it may be a whole prompt
            or (digest in known and digest != digests[record.id])
            or _shows_another_clip(cells, record, depth)
        ):
            yield record.id


def _shows_another_clip(cells: Mapping[str, Any], record: Record, depth: int) -> bool:
    if not (record.footage.files and isinstance(file := cells.get('file'), str) and file):
        return False
    pairs = zip(_parts(file)[::-1][:depth], _parts(record.footage.files[0])[::-1], strict=False)
    try:
        start = float(str(cells.get('start') or 0).replace(',', '.'))
    except ValueError:
        start = record.footage.start or 0
    return any(a != b for a, b in pairs) or abs(start - (record.footage.start or 0)) > 0.01


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in PureWindowsPath(path).parts if part not in ('..', '\\'))

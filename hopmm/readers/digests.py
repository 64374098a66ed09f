"""Digests of rows and their files, which show whether a saved answer or a run still holds."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hopmm.readers.findings.cells import FileCell, file_cells_in
from hopmm.readers.findings.reading import files_read_for, version_of_findings
from hopmm.readers.record import Record


def digest_of(value: Any, digits: int = 12) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def row_digest(record: Record, *more: Any) -> str:
    """Hashes what a row gives the model. Its files count only by their paths."""
    files = list(map(os.path.realpath, record.footage.files))
    history = record.follows or record.history
    return digest_of(
        [record.question, history, dict(record.fields), files, record.footage[2:], *more]
    )


def choices_as_asked(choices: Sequence[str], listed: bool) -> list:
    """Returns what choices add to `row_digest`. `listed` says that the prompt showed them."""
    if not choices:
        return []
    return [list(choices), 'listed'] if listed else [list(choices)]


def files_digest(record: Record, version_of: Callable[[str], Any]) -> str:
    """Hashes the versions of a row's frames and findings. `version_of` is a memo of media's."""
    frames = list(map(version_of, record.footage.files))
    return digest_of([frames, list(map(version_of_findings, _file_cells(record)))])


def first_row_digest(record: Record, *more: Any) -> str:
    """Returns `row_digest` as version 1 of the predictions and of the journal stored it."""
    paths = [path for cell in _file_cells(record) for path in cell.paths if os.path.exists(path)]
    return row_digest(record, *(stamp_of(path)[::-1] for path in paths), *more)


def changed_since(record: Record, nanoseconds: int) -> bool:
    """Whether a row's files were modified after that time. It serves answers with no digest."""
    findings = (path for cell in _file_cells(record) for path, _ in files_read_for(cell))
    return any(stamp_of(path)[1] > nanoseconds for path in (*record.footage.files, *findings))


def stamp_of(path: str) -> Sequence[int]:
    """Returns the size and modification time of a file, or of the archive or folder around it."""
    status = os.stat(next(filter(os.path.exists, [Path(path), *Path(path).parents])))
    return status.st_size, status.st_mtime_ns


def describe_data(dataset: Any) -> dict[str, Any]:
    """Hashes a dataset's questions, answers, frames and fields.

    Frames count by their paths relative to the table's folder, so the data can be moved.
    """
    digests = {what: hashlib.sha256() for what in ('questions', 'answers', 'frames', 'fields')}
    roots = [dataset.reading['media_root'], *map(os.path.dirname, dataset.files)]
    root_forms = {
        as_form(root) for root in roots if root is not None for as_form in (str, os.path.abspath)
    }
    folders = re.compile(
        '|'.join(f'^{re.escape(root)}/*' for root in sorted(root_forms, key=len)[::-1])
    )
    for index in range(len(dataset)):
        row = dataset.get_data_info(index)
        names = [folders.sub('', file) for file in row['footage'].files]
        values = (row['question'], row['history']), row['references'], (names, row['footage'][2:])
        for digest, value in zip(digests.values(), (*values, row['fields']), strict=True):
            digest.update(repr(value).encode('utf-8', 'backslashreplace'))
    return {
        'files': ', '.join(Path(file).name for file in dataset.files),
        'digests': {what: digest.hexdigest()[:16] for what, digest in digests.items()},
    }


def changed_data(
    then: Sequence[Mapping], now: Sequence[Mapping], ignored: str | None = None
) -> Iterator[tuple[str, str]]:
    """Compares two lists from `describe_data`. Yields the old files and a message per change."""
    for before, after in zip(then, now, strict=False):
        for what, digest in after['digests'].items():
            if what != ignored and before['digests'][what] != digest:
                yield before['files'], f'{after["files"]} now has other {what}'


def _file_cells(record: Record) -> Iterator[FileCell]:
    return (cell for value in record.fields.values() for cell in file_cells_in(value))

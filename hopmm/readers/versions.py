"""Digests of a record's inputs, which show whether a saved answer still holds."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hopmm.readers.findings.cells import FileCell, file_cells_in
from hopmm.readers.findings.reading import files_read_for, version_of_findings
from hopmm.readers.record import Record


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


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


def _file_cells(record: Record) -> Iterator[FileCell]:
    return (cell for value in record.fields.values() for cell in file_cells_in(value))

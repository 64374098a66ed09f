"""Writes records of any format as a hopmm table."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hopmm.readers.findings.cells import file_cells_in
from hopmm.readers.record import Record
from hopmm.readers.table import is_own_column
from hopmm.utils.files import atomic_path


def write_table(path: Path, records: Iterable[Record]) -> int:
    """Writes JSON Lines that read back as the same records, and returns their number."""
    count = 0
    with (
        atomic_path(path) as draft,
        draft.open('w', encoding='utf-8', errors='backslashreplace') as file,
    ):
        folder = os.path.realpath(path.parent)
        for record in records:
            print(json.dumps(to_row(record, folder), ensure_ascii=False, default=str), file=file)
            count += 1
    return count


def to_row(record: Record, folder: str) -> dict[str, Any]:
    """Converts a record to a row with paths relative to `folder`, which must have no symlinks."""
    footage, references = record.footage, record.references
    files = [relative_path(file, folder) for file in footage.files]
    optional = {
        'answer': references[0] if len(references) == 1 else references or None,
        'start': footage.start,
        'end': footage.end,
        'times': footage.times or None,
        'cameras': footage.cameras or None,
        'history': None if record.follows else record.history or None,
        'follows': record.follows,
        'clip': record.clip,
        'drive': record.drive,
        'tag': record.tag,
    }
    return {
        'id': record.id,
        **({'images': files} if footage.video is None else {'video': files[0]}),
        'question': record.question,
        **{key: value for key, value in optional.items() if value is not None},
        **{
            f'source_{key}' if is_own_column(key) else key: _moved(value, folder)
            for key, value in record.fields.items()
        },
    }


def _moved(value: Any, folder: str) -> Any:
    """Rewrites the paths of findings files so that they are relative to the new table's folder."""
    paths = [path for cell in file_cells_in(value) for path in cell.paths]
    is_list = isinstance(value, list)
    if not paths or (is_list and len(paths) < len(value)):
        return value
    names = [relative_path(path, folder) + '/' * path.endswith('/') for path in paths]
    if classes := getattr(value, 'names_file', None):
        return '; '.join([*names, relative_path(str(classes), folder)])
    return names if is_list or len(names) > 1 else names[0]


def relative_path(file: str, folder: str) -> str:
    # Symlinks are resolved first, because `..` from a linked folder leads to the target's parent.
    parent, name = os.path.split(file)
    return Path(os.path.relpath(os.path.realpath(parent), folder), name).as_posix()

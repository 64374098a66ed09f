"""Parquet. Images and videos in its cells get the paths that `media.archives` reads."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hopmm.errors import UserError, first_line
from hopmm.media.footage import is_video
from hopmm.readers.rows.row import Row, column_name
from hopmm.utils.extras import import_extra

_COLUMNS = ('image', 'images', 'video', 'videos', 'messages', 'conversations')
_SUFFIX = re.compile(r'\.\w+$')


def read_parquet(path: Path) -> Iterator[Row]:
    with _opened(path) as file:
        # pandas stores its row index as a column.
        names = [n for n in file.schema_arrow.names if not n.startswith('__index_level_')]
        # Batches are small because a cell may hold a whole video, or a long text that parquet
        # stores only once but that is copied for every row.
        size = 16 if _binary_columns(file) else 128
        batches = file.iter_batches(size, columns=names, use_threads=False)
        rows = (cells for batch in batches for cells in batch.to_pylist())
        prefix = f'{path}, row '
        for number, cells in enumerate(rows, start=1):
            yield Row(f'{prefix}{number}', cells)


def binary_columns(path: Path) -> list[str]:
    """Returns the names of the columns that hold bytes at any depth."""
    with _opened(path) as file:
        return _binary_columns(file)


def with_embedded_paths(path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    """Replaces embedded media with paths.

    Identical bytes get the same path, so that a split keeps their rows together.
    """
    columns = [name for name in binary_columns(path) if column_name(name) in _COLUMNS]
    file, paths = os.path.abspath(path), dict[bytes, str]()

    def name(value: Any, place: str, in_video: bool) -> Any:
        if isinstance(value, list):
            # Only `videos` lists videos. Any other list holds frames.
            lists_videos = place.lower().endswith('/videos')
            return [name(item, f'{place}/{n}', lists_videos) for n, item in enumerate(value)]
        if isinstance(value, dict) and value.keys() - {'bytes', 'path'}:
            return {
                key: name(item, f'{place}/{key}', key == 'video') for key, item in value.items()
            }
        cell = value if isinstance(value, dict) else {'bytes': value}
        if not isinstance(cell.get('bytes'), bytes) or not cell['bytes']:
            return value.get('path') if isinstance(value, dict) else value
        suffix = match[0] if (match := _SUFFIX.search(cell.get('path') or '')) else ''
        if in_video and not is_video(suffix):
            suffix = '.mp4'  # marks it as a video; the decoder goes by the content
        return paths.setdefault(hashlib.sha256(cell['bytes']).digest(), f'{file}/{place}{suffix}')

    for number, row in enumerate(rows):
        for key in columns:
            row.cells[key] = name(row.cells[key], f'{number}/{key}', 'video' in key.lower())
        yield row


def _binary_columns(file: Any) -> list[str]:
    return [column.name for column in file.schema_arrow if 'binary' in str(column.type)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow = import_extra('pyarrow', 'tables', f'{path}: parquet')
    parquet = import_extra('pyarrow.parquet', 'tables', f'{path}: parquet')
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f'{path}: cannot be read as parquet: {first_line(error)}') from error

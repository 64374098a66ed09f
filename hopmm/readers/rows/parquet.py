"""Parquet. Images and videos in its cells get the paths that `media.archives` reads."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hopmm.errors import UserError, first_line, import_extra
from hopmm.media.footage import is_video
from hopmm.readers.rows.row import Row, column_name

_MEDIA_COLUMNS = ('image', 'images', 'video', 'videos', 'messages', 'conversations')
_SUFFIX = re.compile(r'\.\w+$')


def read_parquet(path: Path) -> Iterator[Row]:
    arrow = import_extra('pyarrow', 'tables', f'{path}: parquet')
    parquet = import_extra('pyarrow.parquet', 'tables', f'{path}: parquet')
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            # pandas stores its row index as a column.
            names = [n for n in file.schema_arrow.names if not n.startswith('__index_level_')]
            binary = [column.name for column in file.schema_arrow if 'binary' in str(column.type)]
            media = [name for name in binary if column_name(name) in _MEDIA_COLUMNS]
            # Batches are small because a cell may hold a whole video, or a long text that parquet
            # stores only once but that is copied for every row.
            batches = file.iter_batches(16 if binary else 128, columns=names, use_threads=False)
            paths, prefix = dict[bytes, str](), f'{path}, row '
            for number, cells in enumerate(row for batch in batches for row in batch.to_pylist()):
                for key in media:
                    place = f'{os.path.abspath(path)}/{number}/{key}'
                    cells[key] = _with_paths(cells[key], place, 'video' in key.lower(), paths)
                yield Row(f'{prefix}{number + 1}', cells)
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f'{path}: cannot be read as parquet: {first_line(error)}') from error


def _with_paths(value: Any, place: str, in_video: bool, paths: dict[bytes, str]) -> Any:
    """Replaces embedded media with paths. Equal bytes get one, so a split keeps them together."""
    if isinstance(value, list):
        # Only `videos` lists videos. Any other list holds frames.
        are_videos = place.lower().endswith('/videos')
        return [_with_paths(x, f'{place}/{n}', are_videos, paths) for n, x in enumerate(value)]
    if isinstance(value, dict) and value.keys() - {'bytes', 'path'}:
        return {k: _with_paths(x, f'{place}/{k}', k == 'video', paths) for k, x in value.items()}
    cell = value if isinstance(value, dict) else {'bytes': value}
    if not isinstance(cell.get('bytes'), bytes) or not cell['bytes']:
        return value.get('path') if isinstance(value, dict) else value
    suffix = match[0] if (match := _SUFFIX.search(cell.get('path') or '')) else ''
    if in_video and not is_video(suffix):
        suffix = '.mp4'  # marks it as a video; the decoder goes by the content
    return paths.setdefault(hashlib.sha256(cell['bytes']).digest(), place + suffix)

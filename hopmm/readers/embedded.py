"""Gives the images and videos in a parquet file's cells the paths that `media.embedded` reads."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hopmm.media.footage import is_video
from hopmm.readers.rows import Row, column_name
from hopmm.readers.rows.parquet import binary_columns

_COLUMNS = ('image', 'images', 'video', 'videos', 'messages', 'conversations')
_SUFFIX = re.compile(r'\.\w+$')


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

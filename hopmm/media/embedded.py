"""Files held in a parquet file's cells, as Hugging Face's datasets keeps images and videos.

`rows.parquet/7/images/0.png` is item 0 of the column `images` in row 7, counted from 0.
"""

import os
import re
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from threading import Lock
from typing import Any

from hopmm.errors import first_line
from hopmm.utils.extras import import_extra
from hopmm.utils.limits import MAX_ROW_GROUP_BYTES

_PATH = re.compile(r'(?i)(.+\.parquet)/(\d+)/([^.]+)(?:\.\w+)?')
_LOCK = Lock()  # threads that check clips would each load the same row group


def is_embedded(path: str) -> bool:
    match = _match(path)
    return match is not None and os.path.isfile(match[1])


def read_embedded(path: str) -> bytes:
    """Reads an embedded file. A failure raises `OSError`, as it would for an ordinary file."""
    match = _match(path)
    assert match is not None
    file, row, (column, *keys) = match[1], int(match[2]), match[3].split('/')
    arrow = import_extra('pyarrow', 'tables', f'{file}: parquet')
    try:
        with _LOCK:
            version = os.stat(file).st_mtime_ns
            metadata, starts = _layout(file, version)
            group = bisect_right(starts, row) - 1
            if group == metadata.num_row_groups:
                raise IndexError(row)
            value = _column(file, version, group, column)[row - starts[group]].as_py()
        for key in keys:
            value = value[int(key) if isinstance(value, list) else key]
        return memoryview(value['bytes'] if isinstance(value, dict) else value).tobytes()
    except arrow.ArrowException as error:
        raise OSError(first_line(error)) from error
    except (LookupError, TypeError, ValueError) as error:
        raise OSError('the parquet file holds no bytes there') from error


def _match(path: str) -> re.Match[str] | None:
    if '.parquet' not in path.lower():
        return None
    return _PATH.fullmatch(path.replace(os.sep, '/'))


@lru_cache(maxsize=256)
def _layout(file: str, version: int) -> tuple[Any, list[int]]:
    """Returns the file's metadata, and the index of the first row of each row group."""
    metadata = import_extra('pyarrow.parquet', 'tables', f'{file}: parquet').read_metadata(file)
    sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return metadata, list(accumulate(sizes, initial=0))


@lru_cache(maxsize=2)
def _column(file: str, version: int, group: int, column: str) -> Any:
    """Loads one column of a row group, which is the smallest unit that parquet reads."""
    metadata, _ = _layout(file, version)
    if (size := metadata.row_group(group).total_byte_size) > MAX_ROW_GROUP_BYTES:
        raise OSError(
            f'its row group has {size // 10**6:,} MB, and the limit is '
            f'{MAX_ROW_GROUP_BYTES // 10**6:,} MB; write the file with row_group_size=100'
        )
    parquet = import_extra('pyarrow.parquet', 'tables', f'{file}: parquet')
    with parquet.ParquetFile(file, metadata=metadata, pre_buffer=False) as reader:
        return reader.read_row_group(group, [column], use_threads=False)[column]

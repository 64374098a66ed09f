"""Files by path, where a path may lead into a zip archive or into a parquet file's cells.

`images.zip/images/0.jpg` is a member of the archive. `rows.parquet/7/images/0.png` is item 0 of the
column `images` in row 7, counted from 0, as Hugging Face's datasets keeps images and videos.
"""

import io
import os
import posixpath
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from itertools import accumulate
from threading import Lock
from typing import IO, Any
from zipfile import BadZipFile, ZipFile
from zlib import crc32
from zlib import error as ZlibError

from hopmm.errors import UserError, first_line, import_extra
from hopmm.utils.limits import MAX_MEMBER_BYTES, MAX_ROW_GROUP_BYTES

_HASHED_BYTES = 2**16
_SAMPLED_BLOCKS = 256  # so a file of up to 16 MiB is read whole
_IN_PARQUET = re.compile(r'(?i)(.+\.parquet)/(\d+)/([^.]+)(?:\.\w+)?')
_LOCK = Lock()  # threads that check clips would each load the same row group


def cache_key(path: str | os.PathLike) -> tuple:
    """Returns a key that changes when a file on disk does, for caches within one process."""
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns, status.st_size


def file_exists(path: str) -> bool:
    if os.path.isfile(path) or _embedded_at(path):
        return True
    archive, member = _split(path)
    return archive is not None and member in archive.NameToInfo


def file_version(path: str) -> tuple[int, int] | None:
    """Returns a key that changes when the file does, or None if the file cannot be found.

    A member of a zip or parquet file counts by its checksum, so that it outlasts its neighbours.
    """
    try:
        if cell := _embedded_at(path):
            return len(content := _read_embedded(cell)), crc32(content)
        archive, member = _split(path)
        if archive is not None:
            return (entry := archive.getinfo(member)).file_size, entry.CRC
        return (status := os.stat(path)).st_size, status.st_mtime_ns
    except (OSError, KeyError):
        return None


def hash_files(paths: Iterable[str]) -> dict[str, int]:
    """Hashes each file's size and middle, which finds copies cheaply. Skips bad and empty files."""
    hashes = _for_each(paths, lambda path: _hash_file(os.path.abspath(path), file_version(path)))
    return {path: number for path, number in hashes.items() if number}


def content_digests(paths: Iterable[str]) -> dict[str, str | None]:
    """Hashes each file, or blocks from all over a large one. An unreadable file gets None."""
    return _for_each(paths, _content_digest)


def open_file(path: str, streamed: bool = False) -> IO[bytes]:
    """Opens a file for reading, also inside a zip or parquet file.

    With `streamed`, a zip member is unpacked lazily, which suits a header but makes seeking slow.
    """
    if cell := _embedded_at(path):
        return io.BytesIO(_read_embedded(cell))
    archive, member = _split(path)
    if archive is None:
        return open(path, 'rb')
    try:
        if (size := archive.getinfo(member).file_size) > MAX_MEMBER_BYTES:
            raise OSError(
                f'it unpacks to {size:,} bytes, and the limit in a zip is {MAX_MEMBER_BYTES:,}; '
                'unzip it'
            )
        if streamed:
            return archive.open(member)
        with archive.open(member) as file:
            return io.BytesIO(file.read(size))  # a plain read() would inflate past a false size
    except (KeyError, BadZipFile, ZlibError, RuntimeError) as error:
        raise OSError(first_line(error)) from error


def files_under(top: str, on_error: Callable[[OSError], None] | None = None) -> Iterator[str]:
    """Walks a folder, following each symlink once. Hidden files, as macOS's `._*`, are skipped."""
    visited = set()
    for parent, folders, names in os.walk(top, onerror=on_error, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in visited
        visited.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith('.'))
        yield from (os.path.join(parent, n) for n in names if is_new and not n.startswith('.'))


def _read_embedded(match: re.Match[str]) -> bytes:
    """Reads an embedded file. A failure raises `OSError`, as it would for an ordinary file."""
    file, row, (column, *keys) = match[1], int(match[2]), match[3].split('/')
    arrow = import_extra('pyarrow', 'tables', f'{file}: parquet')
    try:
        with _LOCK:
            version = os.stat(file).st_mtime_ns
            metadata, starts = _row_groups(file, version)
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


def _for_each(paths: Iterable[str], read: Callable[[str], Any]) -> dict[str, Any]:
    def or_none(path: str) -> Any:
        with suppress(OSError, UserError):
            return read(path)
        return None

    distinct = dict.fromkeys(paths)
    with ThreadPoolExecutor(8) as threads:  # on a network disk, the time goes to waiting
        return dict(zip(distinct, threads.map(or_none, distinct), strict=True))


def _content_digest(path: str) -> str:
    with open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        digest, step = sha256(b'%d' % size), max(size // _SAMPLED_BLOCKS, _HASHED_BYTES)
        for start in (*range(0, size, step), max(size - _HASHED_BYTES, 0)):
            file.seek(start)
            digest.update(file.read(_HASHED_BYTES))
    return digest.hexdigest()


@cache
def _hash_file(path: str, version: object) -> int | None:
    with open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _HASHED_BYTES, 0) // 2)
        digest = sha256(b'%d %b' % (size, file.read(_HASHED_BYTES))).digest()
    return int.from_bytes(digest[:8], 'big') if size else None


def _split(path: str) -> tuple[ZipFile | None, str]:
    stem, found, member = path.replace(os.sep, '/').partition('.zip/')
    if not found or not os.path.isfile(f'{stem}.zip'):
        return None, ''
    file = f'{stem}.zip'
    return _open_archive(file, cache_key(file), os.getpid()), posixpath.normpath(member)


@lru_cache(maxsize=8)
def _open_archive(path: str, version: tuple, process: int) -> ZipFile:
    """Opens an archive once per process, as forked workers must not share a file position."""
    try:
        return ZipFile(path)
    except (OSError, BadZipFile, ValueError, NotImplementedError) as error:
        raise UserError(f'cannot open {path}: {first_line(error)}; download it again') from error


def _embedded_at(path: str) -> re.Match[str] | None:
    """Matches a path that leads into an existing parquet file."""
    match = '.parquet' in path.lower() and _IN_PARQUET.fullmatch(path.replace(os.sep, '/'))
    return match if match and os.path.isfile(match[1]) else None


@lru_cache(maxsize=256)
def _row_groups(file: str, version: int) -> tuple[Any, list[int]]:
    """Returns the file's metadata, and the index of the first row of each row group."""
    metadata = import_extra('pyarrow.parquet', 'tables', f'{file}: parquet').read_metadata(file)
    sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return metadata, list(accumulate(sizes, initial=0))


@lru_cache(maxsize=2)
def _column(file: str, version: int, group: int, column: str) -> Any:
    """Loads one column of a row group, which is the smallest unit that parquet reads."""
    metadata, _ = _row_groups(file, version)
    if (size := metadata.row_group(group).total_byte_size) > MAX_ROW_GROUP_BYTES:
        raise OSError(
            f'its row group has {size // 10**6:,} MB, and the limit is '
            f'{MAX_ROW_GROUP_BYTES // 10**6:,} MB; write the file with row_group_size=100'
        )
    parquet = import_extra('pyarrow.parquet', 'tables', f'{file}: parquet')
    with parquet.ParquetFile(file, metadata=metadata, pre_buffer=False) as reader:
        return reader.read_row_group(group, [column], use_threads=False)[column]

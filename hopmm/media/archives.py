"""Files by path, where a path may lead into a zip archive: `images.zip/images/0.jpg`."""

import io
import os
import posixpath
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from typing import IO
from zipfile import BadZipFile, ZipFile
from zlib import crc32
from zlib import error as ZlibError

from hopmm.errors import UserError, first_line
from hopmm.media.embedded import is_embedded, read_embedded
from hopmm.utils.limits import MAX_MEMBER_BYTES

_HASHED_BYTES = 2**16


def cache_key(path: str | os.PathLike) -> tuple:
    """Returns a key that changes when a file on disk does, for caches within one process."""
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns, status.st_size


def file_exists(path: str) -> bool:
    if os.path.isfile(path) or is_embedded(path):
        return True
    archive, member = _split(path)
    return archive is not None and member in archive.NameToInfo


def file_version(path: str) -> tuple[int, int] | None:
    """Returns a key that changes when the file does, or None if the file cannot be found.

    A member of a zip or parquet file counts by its checksum, so that it outlasts its neighbours.
    """
    try:
        if is_embedded(path):
            return len(content := read_embedded(path)), crc32(content)
        archive, member = _split(path)
        if archive is not None:
            return (entry := archive.getinfo(member)).file_size, entry.CRC
        return (status := os.stat(path)).st_size, status.st_mtime_ns
    except (OSError, KeyError):
        return None


def hash_files(paths: Iterable[str]) -> dict[str, int]:
    """Hashes each file's size and middle, which finds copies cheaply. Skips bad and empty files."""

    def hash_of(path: str) -> int | None:
        with suppress(OSError, UserError):
            return _hash_file(os.path.abspath(path), file_version(path))
        return None

    distinct = dict.fromkeys(paths)
    with ThreadPoolExecutor(8) as threads:  # on a network disk, the time goes to waiting
        hashes = zip(distinct, threads.map(hash_of, distinct), strict=True)
        return {path: number for path, number in hashes if number}


@cache
def _hash_file(path: str, version: object) -> int | None:
    with open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _HASHED_BYTES, 0) // 2)
        digest = sha256(b'%d %b' % (size, file.read(_HASHED_BYTES))).digest()
    return int.from_bytes(digest[:8], 'big') if size else None


def open_file(path: str, streamed: bool = False) -> IO[bytes]:
    """Opens a file for reading, also inside a zip or parquet file.

    With `streamed`, a zip member is unpacked lazily, which suits a header but makes seeking slow.
    """
    if is_embedded(path):
        return io.BytesIO(read_embedded(path))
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

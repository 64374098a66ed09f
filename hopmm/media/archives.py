"""Files by path, where a path may lead into a zip archive: `images.zip/images/0.jpg`."""

import io
import os
import posixpath
from functools import lru_cache
from typing import IO
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

from hopmm.errors import UserError, first_line
from hopmm.limits import MAX_MEMBER_BYTES
from hopmm.media.embedded import is_embedded, read_embedded


def file_exists(path: str) -> bool:
    if os.path.isfile(path) or is_embedded(path):
        return True
    archive, member = _split(path)
    return archive is not None and member in archive.NameToInfo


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
    return _open_archive(f'{stem}.zip', os.getpid()), posixpath.normpath(member)


@lru_cache(maxsize=8)
def _open_archive(path: str, process: int) -> ZipFile:
    """Opens an archive once per process, as forked workers must not share a file position."""
    try:
        return ZipFile(path)
    except (OSError, BadZipFile, ValueError, NotImplementedError) as error:
        raise UserError(f'cannot open {path}: {first_line(error)}; download it again') from error

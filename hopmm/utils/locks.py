"""Keeps two processes from writing the same file or folder at once.

`filelock` would not do: it empties the file that names the holder, and may leave it behind.
"""

import os
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from io import FileIO
from pathlib import Path

from hopmm.errors import HopmmWarning, UserError

if sys.platform != 'win32':
    import fcntl

# How long to wait for a new holder to write its id, or for a killed holder's workers to exit.
_GRACE_SECONDS = 1.0


def locked_output(target: Path) -> AbstractContextManager[None]:
    """Locks a file or a folder that is replaced as a whole, with a lock file beside it."""
    real = target.resolve()
    return locked(real.with_name(f'.{real.name}.lock'), target)


def locked_folder(folder: Path) -> AbstractContextManager[None]:
    return locked(folder / '.lock', folder)


@contextmanager
def locked(lock: Path, target: Path) -> Iterator[None]:
    """Holds the file `lock` on behalf of `target`, or refuses with the holder's process id.

    The kernel frees the lock of a killed process, so a file that is left behind blocks nothing.
    """
    with ExitStack() as held:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            if sys.platform != 'win32':
                file = held.enter_context(_acquire(lock, target))
                held.callback(lock.unlink, missing_ok=True)
                file.truncate(0)
                file.write(f'process {os.getpid()} on {socket.gethostname()}'.encode())
        except OSError as error:
            raise UserError(f'cannot write {target}: {error.strerror or error}') from error
        yield


def _acquire(lock: Path, target: Path) -> FileIO:
    deadline = time.monotonic() + _GRACE_SECONDS
    while True:
        file = FileIO(lock, 'a+')
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with file:
                file.seek(0)
                holder = file.read(200).decode(errors='replace') or 'another process'
            if time.monotonic() > deadline:
                raise UserError(
                    f'{target} is being written by {holder}; wait for it, or write elsewhere'
                ) from None
            time.sleep(0.05)
            continue
        except OSError:  # some network disks
            message = 'this disk has no file locks, so a second run into the same place is not seen'
            warnings.warn(message, HopmmWarning, stacklevel=1)
            return file
        if _is_still_at(lock, file):
            return file
        file.close()


def _is_still_at(path: Path, file: FileIO) -> bool:
    """Whether `path` is still this open file. The previous holder may have just deleted it."""
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False

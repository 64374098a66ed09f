"""Atomic writes, locks that allow one writer for each output, and the shipped configs' place.

`filelock` would not do: it empties the file that names the holder, and may leave it behind.
"""

import errno
import os
import shutil
import socket
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from hopmm.errors import HopmmWarning, UserError

if sys.platform != 'win32':
    import fcntl


_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How long to wait for a new holder to write its id, or for a killed holder's workers to exit.
_GRACE_SECONDS = 1.0
_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = _PACKAGE / '.mim' / 'configs'
CONFIG_ROOT = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / 'configs'


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, which replaces `target` on success."""
    target = Path(os.path.realpath(target)) if target.is_symlink() else target  # keeps the link
    draft = target.with_name(f'.{target.name}.partial')
    replaced = target.with_name(f'.{target.name}.replaced')
    with _locked(draft.with_name(f'{draft.name}.lock'), target):
        try:
            _remove(draft)
            yield draft
            _flush(draft)
            if draft.is_dir() and target.is_dir():  # a rename cannot replace a folder with content
                _remove(replaced)
                target.rename(replaced)
            draft.replace(target)
            _remove(replaced)
        except OSError as error:
            raise UserError(f'cannot write {target}: {error.strerror or error}') from error
        finally:
            _remove(draft)


@contextmanager
def reporting_a_full_disk(place: str | os.PathLike) -> Iterator[None]:
    """Turns another package's full-disk error into a `UserError` that names its file or `place`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not _is_full_disk(cause):
            cause = cause.__cause__
        if not isinstance(cause, OSError):
            raise
        raise UserError(f'cannot write {cause.filename or place}: {cause.strerror}') from error


def write_text(target: Path, text: str) -> None:
    with atomic_path(target) as draft:
        draft.write_text(text, encoding='utf-8')


def make_folder(folder: Path, remedy: str | None = None) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        fault = f'cannot make the folder {folder}: {error.strerror}'
        raise UserError(f'{fault}; {remedy}' if remedy else fault) from error


def check_output(target: Path, inputs: Iterable[str | os.PathLike]) -> None:
    if target.is_dir() or any(target.resolve() == Path(path).resolve() for path in inputs):
        raise UserError(f'{target} is a folder or one of the inputs; name a new file')


def locked_output(target: Path) -> AbstractContextManager[None]:
    """Locks a file or a folder that is replaced as a whole, with a lock file beside it."""
    real = target.resolve()
    return _locked(real.with_name(f'.{real.name}.lock'), target)


def locked_folder(folder: Path) -> AbstractContextManager[None]:
    return _locked(folder / '.lock', folder)


@contextmanager
def _locked(lock: Path, target: Path) -> Iterator[None]:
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


def _is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and (
        error.errno in _NO_ROOM or 'No usable temporary directory' in str(error)
    )


def _flush(path: Path) -> None:
    """Syncs files to disk. A folder's files get its permissions, as safetensors' are private."""
    for file in filter(Path.is_file, [path, *path.rglob('*')]):
        if path.is_dir():
            with suppress(OSError):  # some network disks have no modes
                file.chmod(path.stat().st_mode & 0o666)
        with file.open('rb+') as handle:
            os.fsync(handle.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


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

"""Atomic writes, which leave either the old content or the new, and never a partial file."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hopmm.errors import UserError
from hopmm.utils.locks import locked

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, which replaces `target` on success."""
    draft = target.with_name(f'.{target.name}.partial')
    replaced = target.with_name(f'.{target.name}.replaced')
    with locked(draft.with_name(f'{draft.name}.lock'), target):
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

"""Runs a command: its result goes to stdout, and a user's mistake to stderr as one line.

Either stream may be a closed pipe, or on a full disk.
"""

import logging
import os
import re
import select
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import HopmmWarning, Interrupted, Terminated, UserError
from hopmm.utils.files import reporting_a_full_disk
from hopmm.utils.processes import end_with_parent

EXPLAINED_MARK = 'HOPMM_EXPLAINED_MARK'
"""The variable that names a file in which a rank records that it has already reported an error."""

_INTERRUPTED = 128 + signal.SIGINT
_TERMINATED = 128 + signal.SIGTERM
_PIPE_CLOSED = 141  # what a shell reports for SIGPIPE
_NOISE = (
    # What torchao, the OpenMMLab toolboxes and timm do with PyTorch, which a user cannot change.
    r'is an Enum subclass and is now natively supported by torch\.compile',
    r'torch\.meshgrid: in an upcoming release',
    # bitsandbytes, about an optional CPU kernel.
    r'kernels-community/quantization-bitsandbytes|Failed to load CPU gemm_4bit_forward',
    # torchrun, on every start and stop.
    r'Setting OMP_NUM_THREADS environment variable for each process',
    r'Sending process \d+ closing signal',
    r'Received \S+ death signal, shutting down workers',
)


class Outcome(NamedTuple):
    """A command's output and exit status. A command that always exits with 0 returns only text."""

    text: str
    status: int


def run_command(args: Namespace) -> int:
    """Calls `args.run`. What it returns goes to stdout, and all that it prints to stderr."""
    mark = os.environ.get(EXPLAINED_MARK)
    end_with_parent()
    try:
        if status := _run_and_print(args):
            _leave_mark(mark, status)
        return status
    except UserError as error:
        # A dataloader worker re-raises with its traceback in front of the message.
        message = str(error).rpartition(f'{UserError.__module__}.UserError: ')[2].strip()
        return _report_end(f'error: {message}', 2, mark)
    except Interrupted as stop:
        return _report_end(str(stop), _INTERRUPTED, mark)
    except Terminated as stop:
        return _report_end(str(stop), _TERMINATED, mark)
    except KeyboardInterrupt:
        return _report_end('interrupted', _INTERRUPTED, mark)
    except BrokenPipeError:
        if _has_lost_a_reader():
            _leave_mark(mark, _PIPE_CLOSED)
            return _PIPE_CLOSED
        raise
    except RuntimeError:
        # A collective failed because another rank has reported an error and exited.
        if mark and Path(mark).exists():
            return 2
        raise
    finally:
        flush_or_discard()


def once(result: str) -> str:
    """Returns `result` on rank 0 and an empty string elsewhere, so that it is printed once."""
    return result if is_rank_0() else ''


def is_rank_0() -> bool:
    return os.environ.get('RANK', '0') == '0'


def flush_or_discard() -> None:
    """Flushes both streams, and discards what cannot be written.

    Otherwise Python would try again at exit, print the error and change the exit status to 120.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, 'wb') as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def without_known_noise() -> Iterator[None]:
    """Hides the warnings in `_NOISE`, unless `PYTHONWARNINGS` is set."""
    if sys.warnoptions:
        yield
        return
    make_record, show = logging.getLogRecordFactory(), warnings.showwarning

    def make_quiet_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        # A filter would not work, since each of these packages installs its own handlers.
        record = make_record(*args, **kwargs)
        if record.levelno == logging.WARNING and _is_noise(record.getMessage()):
            record.levelno = -1
        return record

    def show_quietly(message: Warning | str, category: type[Warning], *more: Any) -> None:
        if issubclass(category, HopmmWarning):
            print(f'hopmm: warning: {message}', file=sys.stderr)
        elif not _is_noise(str(message)):
            show(message, category, *more)

    with warnings.catch_warnings():
        warnings.showwarning = show_quietly  # type: ignore[assignment]
        logging.setLogRecordFactory(make_quiet_record)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)


def _run_and_print(args: Namespace) -> int:
    with (
        reporting_a_full_disk('to the disk'),
        redirect_stdout(sys.stderr),
        without_known_noise(),
        _importing_named_code(args),
    ):
        result = args.run(args)
    text, status = result if isinstance(result, Outcome) else (result, 0)
    if text:
        _print_result(text)
    return status


def _report_end(message: str, status: int, mark: str | None) -> int:
    with suppress(OSError):  # The exit status still reports the failure.
        print(f'hopmm: {message}', file=sys.stderr)
    _leave_mark(mark, status)
    return status


def _leave_mark(mark: str | None, status: int) -> None:
    if mark:
        # On a full disk the file stays empty, which the launcher reads as status 2.
        with suppress(OSError):
            Path(mark).write_text(str(status))


@contextmanager
def _importing_named_code(args: Namespace) -> Iterator[None]:
    """Applies `--custom-imports` and `--trust-code`, in a command that has them."""
    with ExitStack() as stack:
        if modules := getattr(args, 'custom_imports', None):
            from hopmm.config.plugins import import_plugins

            import_plugins({'imports': modules})
        if getattr(args, 'trust_code', False):
            from hopmm.config.trust import trusting_code

            stack.enter_context(trusting_code())
        yield


def _print_result(text: str) -> None:
    encoding = sys.stdout.encoding or 'utf-8'  # It may lack some of an answer's characters.
    try:
        print(text.encode(encoding, 'backslashreplace').decode(encoding), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f'cannot write to stdout: {error.strerror}') from error


def _has_lost_a_reader() -> bool:
    """Whether stdout or stderr was closed, as by `| head`. Any other broken pipe is a fault."""
    if sys.platform == 'win32':
        return True
    poller = select.poll()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # The stream may have no file descriptor.
            poller.register(stream, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


def _is_noise(message: str) -> bool:
    return any(re.search(pattern, message) for pattern in _NOISE)

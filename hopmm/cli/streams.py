"""Writes to stdout and stderr, either of which may be a closed pipe or on a full disk."""

import os
import select
import sys
from contextlib import suppress

from hopmm.errors import UserError

PIPE_CLOSED = 141  # what a shell reports for SIGPIPE


def print_result(text: str) -> None:
    encoding = sys.stdout.encoding or 'utf-8'  # It may lack some of an answer's characters.
    try:
        print(text.encode(encoding, 'backslashreplace').decode(encoding), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f'cannot write to stdout: {error.strerror}') from error


def report(message: str) -> None:
    with suppress(OSError):  # The exit status still reports the failure.
        print(f'hopmm: {message}', file=sys.stderr)


def has_lost_a_reader() -> bool:
    """Whether stdout or stderr was closed, as by `| head`. Any other broken pipe is a fault."""
    if sys.platform == 'win32':
        return True
    poller = select.poll()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # The stream may have no file descriptor.
            poller.register(stream, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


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

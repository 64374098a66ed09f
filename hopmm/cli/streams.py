"""stdout and stderr, which may be a closed pipe or a file on a full disk."""

import os
import select
import sys
from contextlib import suppress

from hopmm.errors import UserError

PIPE_CLOSED = 141  # what a shell reports for SIGPIPE


def print_result(text: str) -> None:
    encoding = sys.stdout.encoding or 'utf-8'  # which may not have every character of an answer
    try:
        print(text.encode(encoding, 'backslashreplace').decode(encoding), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f'cannot write to stdout: {error.strerror}') from error


def report(message: str) -> None:
    with suppress(OSError):  # the exit status still tells
        print(f'hopmm: {message}', file=sys.stderr)


def has_lost_a_reader() -> bool:
    """Tells `| head` from a broken pipe to Java or to a worker, which is a fault."""
    if sys.platform == 'win32':
        return True
    poller = select.poll()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # it is no file
            poller.register(stream, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


def flush_or_discard() -> None:
    """Python would try again as it exits, print the error, and change the status to 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, 'wb') as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())

"""The `hopmm` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

from hopmm.cli import (
    ask,
    cache,
    check_base,
    compare,
    data,
    env,
    explain,
    export,
    label,
    list_,
    quantize,
    score,
    serve,
    streams,
    study,
    test,
    train,
)
from hopmm.cli.outcome import Outcome
from hopmm.cli.quiet import without_known_noise
from hopmm.cli.run_options import importing_named_code
from hopmm.cli.subcommands import add_subcommands
from hopmm.errors import Interrupted, Terminated, UserError
from hopmm.utils.files import reporting_a_full_disk
from hopmm.utils.processes import end_with_parent
from hopmm.version import __version__

EXPLAINED_MARK = 'HOPMM_EXPLAINED_MARK'
"""The variable that names a file in which a rank records that it has already reported an error."""

_INTERRUPTED = 128 + signal.SIGINT
_TERMINATED = 128 + signal.SIGTERM

_COMMANDS = {
    'ask': ask,
    'label': label,
    'train': train,
    'test': test,
    'score': score,
    'compare': compare,
    'study': study,
    'data': data,
    'cache': cache,
    'explain': explain,
    'export': export,
    'quantize': quantize,
    'serve': serve,
    'check-base': check_base,
    'list': list_,
    'env': env,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog='hopmm', description='Question answering about driving scenes with Hints of Prompt.'
    )
    parser.add_argument('--version', action='version', version=__version__)
    add_subcommands(parser, _COMMANDS)
    try:
        args = parser.parse_args(argv)
    finally:
        streams.flush_or_discard()  # --help and --version print and exit
    return run_command(args)


def run_command(args: argparse.Namespace) -> int:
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
        return _explain(f'error: {message}', 2, mark)
    except Interrupted as stop:
        return _explain(str(stop), _INTERRUPTED, mark)
    except Terminated as stop:
        return _explain(str(stop), _TERMINATED, mark)
    except KeyboardInterrupt:
        return _explain('interrupted', _INTERRUPTED, mark)
    except BrokenPipeError:
        if streams.has_lost_a_reader():
            _leave_mark(mark, streams.PIPE_CLOSED)
            return streams.PIPE_CLOSED
        raise
    except RuntimeError:
        # A collective failed because another rank has reported an error and exited.
        if mark and Path(mark).exists():
            return 2
        raise
    finally:
        streams.flush_or_discard()


def _run_and_print(args: argparse.Namespace) -> int:
    with (
        reporting_a_full_disk('to the disk'),
        redirect_stdout(sys.stderr),
        without_known_noise(),
        importing_named_code(args),
    ):
        result = args.run(args)
    text, status = result if isinstance(result, Outcome) else (result, 0)
    if text:
        streams.print_result(text)
    return status


def _explain(message: str, status: int, mark: str | None) -> int:
    streams.report(message)
    _leave_mark(mark, status)
    return status


def _leave_mark(mark: str | None, status: int) -> None:
    if mark:
        # On a full disk the file stays empty, which the launcher reads as status 2.
        with suppress(OSError):
            Path(mark).write_text(str(status))

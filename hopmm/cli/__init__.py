"""The `hopmm` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from hopmm.cli import (
    ask,
    cache,
    compare,
    data,
    env,
    explain,
    export,
    list_,
    quantize,
    score,
    serve,
    study,
    test,
    train,
)
from hopmm.cli.outcome import Outcome
from hopmm.cli.quiet import only_own_warnings
from hopmm.cli.subcommands import add_subcommands
from hopmm.errors import Terminated, UserError
from hopmm.version import __version__

EXPLAINED_MARK = 'HOPMM_EXPLAINED_MARK'
"""Names a file by which one launched process tells the others that it has reported a mistake."""

_TERMINATED = 128 + signal.SIGTERM

_COMMANDS = {
    'ask': ask,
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
    'list': list_,
    'env': env,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog='hopmm', description='Question answering about driving scenes with Hints of Prompt.'
    )
    parser.add_argument('--version', action='version', version=__version__)
    add_subcommands(parser, _COMMANDS)
    return run_command(parser.parse_args(argv))


def run_command(args: argparse.Namespace) -> int:
    """Calls `args.run`. What it returns goes to stdout, and all that it prints to stderr."""
    mark = os.environ.get(EXPLAINED_MARK)
    try:
        with redirect_stdout(sys.stderr), only_own_warnings():
            result = args.run(args)
    except UserError as error:
        # A loader's worker re-raises with its traceback in front of the message.
        message = str(error).rpartition(f'{UserError.__module__}.UserError: ')[2].strip()
        print(f'hopmm: error: {message}', file=sys.stderr)
        if mark:
            Path(mark).touch()
        return 2
    except Terminated as stop:
        print(f'hopmm: {stop}', file=sys.stderr)
        if mark:
            Path(mark).write_text(str(_TERMINATED))
        return _TERMINATED
    except RuntimeError:
        if mark and Path(mark).exists():  # a collective has lost the process that made the report
            return 2
        raise
    except KeyboardInterrupt:
        return 130
    text, status = result if isinstance(result, Outcome) else (result, 0)
    if text:
        encoding = sys.stdout.encoding or 'utf-8'  # a pipe on Windows cannot take every answer
        print(text.encode(encoding, 'backslashreplace').decode(encoding))
    return status

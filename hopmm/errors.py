"""The exceptions that hopmm raises on purpose, and what words their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class UserError(Exception):
    """An error that the user can fix. The message is one line that says where, what and how."""


class ServerError(UserError):
    """A failure of another server, which is no fault of the question that was sent to it."""


class EngineError(ServerError):
    """A failure of the remote LLM engine. `fault` omits the URL."""

    def __init__(self, url: str, fault: str, detail: str = '') -> None:
        super().__init__(url, fault, ' '.join(detail.split())[:500])
        self.fault = fault

    def __str__(self) -> str:
        url, fault, detail = self.args
        return f'the engine at {url} {fault}{"; " * bool(detail)}{detail}'


class HopmmWarning(UserWarning):
    """A warning about something that may be intended, but that the user should know of."""


class Terminated(Exception):
    """Raised when a run that was asked to stop has saved its state and ends unfinished."""


class Interrupted(Terminated, KeyboardInterrupt):
    """A `Terminated` that was caused by Ctrl-C."""


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Puts a file, a row or a key in front of the message of a `UserError` from inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f'{where}: {error}') from error


def first_line(error: BaseException) -> str:
    """The gist of another package's error, to quote in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """Lists the first few names in sorted order, as in `a, b, c and 5 more`."""
    ordered = sorted(names)
    rest = f' and {len(ordered) - limit} more' if len(ordered) > limit else ''
    return ', '.join(ordered[:limit]) + rest


def require_positive_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UserError(f'{name} must be a whole number above 0, not {value!r}')


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports a module that one of setup.py's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module.partition('.')[0]}; in hopmm's folder, run: "
            f'pip install ".[{extra}]"'
        ) from error

from collections.abc import Iterable


class UserError(Exception):
    """A fault that the user can mend. The message is one line: where, what, and the remedy."""


class EngineError(UserError):
    """The engine that runs the LLM fails, whatever the question. `fault` names no address."""

    def __init__(self, url: str, fault: str, detail: str = '') -> None:
        super().__init__(url, fault, ' '.join(detail.split())[:500])
        self.fault = fault

    def __str__(self) -> str:
        url, fault, detail = self.args
        return f'the engine at {url} {fault}{"; " * bool(detail)}{detail}'


class HopmmWarning(UserWarning):
    """Something that may be meant, but that the user should know of."""


class Terminated(Exception):
    """A run that was asked to stop has saved, and ends unfinished."""


class Interrupted(Terminated, KeyboardInterrupt):
    """The same, after Ctrl-C."""


def first_line(error: BaseException) -> str:
    """The gist of another package's error, to quote in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """`a, b, c and 5 more`"""
    ordered = sorted(names)
    rest = f' and {len(ordered) - limit} more' if len(ordered) > limit else ''
    return ', '.join(ordered[:limit]) + rest


def require_positive_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UserError(f'{name} must be a whole number above 0, not {value!r}')

from typing import NamedTuple


class Outcome(NamedTuple):
    """A command's output and exit status. A command that always exits with 0 returns only text."""

    text: str
    status: int

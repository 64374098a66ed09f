from typing import NamedTuple


class Outcome(NamedTuple):
    """What a command returns in place of its text, to exit with another status than 0."""

    text: str
    status: int

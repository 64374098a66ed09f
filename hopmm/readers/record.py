from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hopmm.media import Footage

_TABLE = 'hopmm_table'


class Record(NamedTuple):
    """What a reader gives for one question: a `Sample`, with its frames still on disk."""

    id: str
    origin: str
    """For messages: `table.jsonl, line 3`."""
    footage: Footage
    question: str
    references: Sequence[str]
    """Empty for a question that has no answer yet."""
    history: Sequence[tuple[str, str]] = ()
    follows: str | None = None
    """The id of the turn before, which is the record before. `history` then ends with that turn."""
    clip: str | None = None
    drive: str | None = None
    tag: str | None = None
    fields: Mapping[str, Any] = {}

    @property
    def clip_key(self) -> Any:
        """Equal for the questions of one clip, whether or not the file names its clips."""
        return self.clip or (self.footage if self.footage.files else self.origin)

    @property
    def table(self) -> str | None:
        """The name that `in_table` gave it."""
        return self.fields.get(_TABLE)

    def in_table(self, name: str) -> 'Record':
        """This record as a row of one of several mixed tables, which may share ids."""
        follows = self.follows and f'{name}/{self.follows}'
        fields = {**self.fields, _TABLE: name}
        return self._replace(id=f'{name}/{self.id}', follows=follows, fields=fields)

    def after(self, earlier: 'Record') -> 'Record':
        """This record as the turn that follows `earlier`."""
        turn = (earlier.question, earlier.references[0] if earlier.references else '')
        return self._replace(history=[*earlier.history, turn], follows=earlier.id)


@dataclass(frozen=True)  # not a tuple, which a loader's collation would take apart
class Problem:
    """What a reader gives for a bad row."""

    origin: str
    cause: str

    def __str__(self) -> str:
        return f'{self.origin}: {self.cause}'


def as_conversation(turns: Iterable[Record]) -> Iterator[Record]:
    earlier = None
    for turn in turns:
        earlier = turn if earlier is None else turn.after(earlier)
        yield earlier

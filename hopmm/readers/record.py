from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hopmm.media import Footage

_TABLE = 'hopmm_table'


class Record(NamedTuple):
    """One question as a reader returns it. Unlike a `Sample`, it has its frames still on disk.

    Examples:
        >>> from hopmm.readers import read_records
        >>> record = read_records('test.jsonl')[0]
        >>> record.id, record.tag, record.origin
        ('test-0000-light', 'light', 'test.jsonl, line 1')
        >>> record.question
        'What colour is the traffic light?'
        >>> record.footage.images
        ('./images/test/test-0000.png',)
    """

    id: str
    """The question's id, which is unique in its file. Predictions are matched by it."""
    origin: str
    """Where the row is, for error messages, such as `table.jsonl, line 3`."""
    footage: Footage
    """The images or the part of a video that the question is about."""
    question: str
    """The text of the question."""
    references: Sequence[str]
    """The correct answers. Empty for a question that has no answer yet."""
    history: Sequence[tuple[str, str]] = ()
    """The earlier turns of the conversation, as (question, answer) pairs."""
    follows: str | None = None
    """The id of the previous turn, which must be the previous record and the end of `history`."""
    clip: str | None = None
    """The name of the clip."""
    drive: str | None = None
    """The name of the drive that the clip comes from. Splits and intervals keep it whole."""
    tag: str | None = None
    """The kind of question. Scores are also reported for each tag."""
    fields: Mapping[str, Any] = {}
    """The row's other columns, which hints and metrics can read."""

    @property
    def clip_key(self) -> Any:
        """A key that all questions about one clip share, even if the file names no clips."""
        return self.clip or (self.footage if self.footage.files else self.origin)

    @property
    def table(self) -> str | None:
        """The name of the record's table if several are mixed (see `in_table`), or else None."""
        return self.fields.get(_TABLE)

    def in_table(self, name: str) -> 'Record':
        """Marks the record as a row of one of several mixed tables, whose ids may collide.

        Args:
            name: The name of the table.

        Returns:
            A copy whose `id` and `follows` start with `NAME/`.
        """
        follows = self.follows and f'{name}/{self.follows}'
        fields = {**self.fields, _TABLE: name}
        return self._replace(id=f'{name}/{self.id}', follows=follows, fields=fields)

    def after(self, earlier: 'Record') -> 'Record':
        """Makes the record the next turn of a conversation.

        Args:
            earlier: The previous turn.

        Returns:
            A copy that `follows` that turn, and whose `history` ends with its question and its
                first reference.
        """
        turn = (earlier.question, earlier.references[0] if earlier.references else '')
        return self._replace(history=[*earlier.history, turn], follows=earlier.id)


@dataclass(frozen=True)  # not a tuple, which a loader's collation would take apart
class Problem:
    """A bad row, as a reader reports it."""

    origin: str
    """Where the row is, such as `table.jsonl, line 3`."""
    cause: str
    """What is wrong with the row."""

    def __str__(self) -> str:
        return f'{self.origin}: {self.cause}'


def as_conversation(turns: Iterable[Record]) -> Iterator[Record]:
    earlier = None
    for turn in turns:
        earlier = turn if earlier is None else turn.after(earlier)
        yield earlier

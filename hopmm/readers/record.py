"""A reader's output, `Record`s and `Problem`s, and its input."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.media.archives import file_exists
from hopmm.readers.rows import Row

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


Entries = Iterator[Record | Problem]


@dataclass(eq=False)
class RowFile:
    """The input of a reader: a file's rows, and the folder that holds its images and videos."""

    path: Path
    rows: Iterator[Row]
    media_root: str
    split: str | None = None
    notes: Counter[str] = field(default_factory=Counter)
    """What was left out or changed on purpose, and how often."""
    lacks_frames: bool = False
    """Whether the file has no column for frames. That is allowed in references for scoring."""
    is_for_scoring: bool = False
    """Whether the rows are only references, in which a column `file` need not name frames."""
    needs_questions: bool = True
    """False if the table may list only footage, because the caller supplies the questions."""
    unchecked_ids: set[str] = field(default_factory=set)
    """The ids of the model-labelled rows that were left out, since nobody has checked them."""

    @property
    def uses_answers(self) -> bool:
        """Whether a model may be trained or tested on the rows, with their frames and answers."""
        return self.needs_questions and not self.is_for_scoring

    def convert(self, to_records: Callable[[Row, int], Iterable[Record | Problem]]) -> Entries:
        """Calls `to_records(row, position)` on each row. A `UserError` becomes a `Problem`."""
        for position, row in enumerate(self.rows):
            if row.fault:
                yield Problem(row.origin, row.fault)
                continue
            try:
                yield from list(to_records(row, position))
            except UserError as error:
                yield Problem(row.origin, str(error))

    def resolve(self, path: str) -> str:
        if '://' in path or path.startswith('data:'):
            raise UserError(f'{path:.80} is not fetched; save it as a file, and give its path')
        return os.path.join(self.media_root, path.replace('\\', '/'))

    def find(self, path: str) -> str:
        """Like `resolve`, but drops a leading `../` or `data/` if the file is not found with it.

        Paths in published data sets start from the folder where their authors ran their code.
        """
        resolved = self.resolve(path)
        for prefix in ('../', './data/', 'data/'):
            if path.startswith(prefix) and not file_exists(resolved):
                return self.resolve(path.removeprefix(prefix))
        return resolved

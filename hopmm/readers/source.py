import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hopmm.errors import UserError
from hopmm.media.archives import file_exists
from hopmm.readers.record import Problem, Record
from hopmm.readers.rows import Row

Entries = Iterator[Record | Problem]


@dataclass
class Source:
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

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hopmm.errors import UserError
from hopmm.media.archives import file_exists
from hopmm.readers.record import Problem, Record
from hopmm.rows import Row

Entries = Iterator[Record | Problem]


@dataclass
class Source:
    """What a reader is given: a file's rows, and the place of its frames."""

    path: Path
    rows: Iterator[Row]
    media_root: str
    split: str | None = None
    notes: Counter[str] = field(default_factory=Counter)
    """What was left out or changed on purpose, and how often."""
    lacks_frames: bool = False
    """Whether the file has no place for frames at all, as references for scoring need not."""
    is_for_scoring: bool = False
    """References need no frames, so there a column `file` may mean something else."""
    needs_questions: bool = True
    """False for a table that may list only footage, about which the caller has questions."""

    def convert(self, to_records: Callable[[Row, int], Iterable[Record | Problem]]) -> Entries:
        """Calls `to_records(row, position)` on each row. One that it refuses becomes a problem."""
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
        """`resolve` for published files, whose paths start where their authors ran their code."""
        resolved = self.resolve(path)
        for prefix in ('../', './data/', 'data/'):
            if path.startswith(prefix) and not file_exists(resolved):
                return self.resolve(path.removeprefix(prefix))
        return resolved

"""Checks the columns of findings, as `ColumnFindings` would read them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hopmm.errors import UserError
from hopmm.findings.cells import file_cells_in, is_findings_column
from hopmm.findings.reading import read_cell, require_files
from hopmm.media.frame import Frame
from hopmm.readers import Record
from hopmm.rows import column_name


class FindingsCheck:
    """Of the columns `findings` and `findings_NAME` that hold any, and those that a model reads.

    Args:
        classes: For each column that a model reads, its source's `classes`.
    """

    def __init__(self, records: Sequence[Record], classes: Mapping[str, Any]) -> None:
        cells = ((key, value) for record in records for key, value in record.fields.items())
        self.classes: dict[str, Any] = {
            column_name(key): None
            for key, value in cells
            if is_findings_column(key) and (file_cells_in(value) or str(value).lstrip()[:1] == '[')
        }
        self.classes.update((column_name(key), value) for key, value in classes.items())
        self._needs_names = set(map(column_name, classes))
        self.faults: dict[str, list[str]] = {}
        """By a record's id."""
        self._labels: list[Counter[str]] = []  # each clip's, since threads check them side by side

    @property
    def labels(self) -> Counter[str]:
        return sum(self._labels, Counter())

    def check(self, records: Sequence[Record], frames: Sequence[Frame] | None) -> None:
        """Of one clip's records. Without its `frames`, it only sees that the files exist."""
        for column in self.classes:
            known: dict[str, str | None] = {}  # a clip's questions mostly repeat their cell
            for record in records:
                cell = {column_name(str(k)): v for k, v in record.fields.items()}.get(column)
                if repr(cell) not in known:
                    known[repr(cell)] = self._fault_of(column, cell, frames)
                if fault := known[repr(cell)]:
                    self.faults.setdefault(record.id, []).append(f'"{column}": {fault}')

    def _fault_of(self, column: str, cell: Any, frames: Sequence[Frame] | None) -> str | None:
        try:
            if frames is None:
                require_files(cell)
            else:
                # Without a model, the classes' names may be in a config that is not known here.
                found = read_cell(cell, frames, self.classes[column], column in self._needs_names)
                self._labels.append(Counter(finding.label for each in found for finding in each))
        except UserError as error:
            return str(error)
        return None

"""Checks the columns of findings, as `ColumnFindings` would read them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from threading import Lock
from typing import Any

from hopmm.errors import UserError, some_of
from hopmm.media import Footage
from hopmm.media.frame import Frame
from hopmm.readers import Record
from hopmm.readers.findings.cells import holds_findings
from hopmm.readers.findings.class_names import ClassNames
from hopmm.readers.findings.coverage import NO_MATCH, Coverage
from hopmm.readers.findings.reading import read_cell
from hopmm.readers.rows import column_name


class FindingsCheck:
    """Checks the `findings` and `findings_NAME` columns in use, and any that the model reads.

    Args:
        records: The records of the table.
        sources: The model's `ColumnFindings`, by the column that each reads.
    """

    def __init__(self, records: Sequence[Record], sources: Mapping[str, Any]) -> None:
        self.sources = {column_name(key): source for key, source in sources.items()}
        held = (
            column_name(key)
            for record in records
            for key, value in record.fields.items()
            if holds_findings(key, value)
        )
        self.labels = {column: Counter[str]() for column in (*dict.fromkeys(held), *self.sources)}
        """How many findings each column has of each label."""
        self.faults: dict[str, list[str]] = {}
        """The error messages for each record id."""
        self.unknown = Counter[str]()
        """How many frames each column has no file or time for."""
        self._coverage = {column: Coverage() for column in self.labels}
        self._lock = Lock()  # clips are checked in parallel threads

    def check(self, records: Sequence[Record], frames: Sequence[Frame] | None) -> None:
        """Checks one clip's records. Without `frames`, it only checks that the files exist."""
        for column in self.labels:
            known: dict[str, str | None] = {}  # a clip's questions mostly repeat their cell
            for record in records:
                cell = {column_name(str(k)): v for k, v in record.fields.items()}.get(column)
                if repr(cell) not in known:
                    known[repr(cell)] = self._fault_of(column, cell, record.footage, frames)
                if fault := known[repr(cell)]:
                    self.faults.setdefault(record.id, []).append(f'"{column}": {fault}')

    def column_faults(self, were_read: bool) -> Iterator[str]:
        """Yields errors about whole columns. `were_read` says that the clips had their frames."""
        for column, labels in self.labels.items():
            source = self.sources.get(column)
            named = {*source.names, *(source.labels or ())} if source else set()
            if self._coverage[column].matches_nothing:
                yield f'"{column}" {NO_MATCH}'
            elif were_read and not labels and not self.faults:
                yield f'"{column}" gives no frame a finding'
            elif labels and (unknown := named - {*labels, *(source.classes if source else ())}):
                yield f'"{column}" has no label {some_of(unknown)}, which the model\'s config names'

    def _fault_of(
        self, column: str, cell: Any, footage: Footage, frames: Sequence[Frame] | None
    ) -> str | None:
        source = self.sources.get(column)
        # Without a model, the classes' names may be in a config that is not known here.
        names = source.class_names if source else ClassNames(are_needed=False)
        try:
            self._coverage[column].covers(cell, footage)
            found = [] if frames is None else read_cell(cell, frames, names)
        except UserError as error:
            return str(error)
        with self._lock:
            self.labels[column].update(each.label for own in found for each in own or ())
            self.unknown[column] += found.count(None)
        return None

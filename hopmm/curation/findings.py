"""Checks the columns of findings, as `ColumnFindings` would read them."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

from hopmm.errors import UserError, some_of
from hopmm.findings.cells import file_cells_in, holds_findings
from hopmm.findings.folders import files_for
from hopmm.findings.reading import read_cell, require_files
from hopmm.media.frame import Frame
from hopmm.readers import Record
from hopmm.rows import column_name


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
        self._owners: dict[str, str] = {}  # maps each findings file in a folder to its image
        self._lock = Lock()  # clips are checked in parallel threads

    def check(self, records: Sequence[Record], frames: Sequence[Frame] | None) -> None:
        """Checks one clip's records. Without `frames`, it only checks that the files exist."""
        for column in self.labels:
            known: dict[str, str | None] = {}  # a clip's questions mostly repeat their cell
            for record in records:
                cell = {column_name(str(k)): v for k, v in record.fields.items()}.get(column)
                if repr(cell) not in known:
                    known[repr(cell)] = self._fault_of(column, cell, frames)
                if fault := known[repr(cell)]:
                    self.faults.setdefault(record.id, []).append(f'"{column}": {fault}')

    def column_faults(self) -> Iterator[str]:
        """Yields errors about whole columns. Call it after checking all clips with their frames."""
        for column, labels in self.labels.items():
            source = self.sources.get(column)
            named = {*source.names, *(source.labels or ())} if source else set()
            if not labels and not self.faults:
                yield f'"{column}" gives no frame a finding; check its files\' names, and its times'
            elif labels and (unknown := named - {*labels, *(source.classes if source else ())}):
                yield f'"{column}" has no label {some_of(unknown)}, which the model\'s config names'

    def _fault_of(self, column: str, cell: Any, frames: Sequence[Frame] | None) -> str | None:
        source = self.sources.get(column)
        try:
            require_files(cell)
            self._claim_files(cell)
            if frames is not None:
                # Without a model, the classes' names may be in a config that is not known here.
                found = read_cell(cell, frames, source and source.classes, source is not None)
                with self._lock:
                    self.labels[column].update(each.label for own in found for each in own)
        except UserError as error:
            return str(error)
        return None

    def _claim_files(self, cell: Any) -> None:
        """Refuses a findings file that matches same-named images from two different drives."""
        for each in file_cells_in(cell):
            for folder in filter(os.path.isdir, each.paths):
                for image, file in zip(each.images, files_for(folder, each.images), strict=True):
                    own = os.path.realpath(image)
                    if file and (other := self._owners.setdefault(file, own)) != own:
                        raise UserError(
                            f'{file} would be of both {image} and {other}; '
                            f'move it into a subfolder {Path(own).parent.name}'
                        )

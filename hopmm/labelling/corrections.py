"""Reads an output of `hopmm label` back, with a person's corrections in place of its answers."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hopmm.errors import HopmmWarning, UserError, naming, some_of
from hopmm.media import Footage
from hopmm.readers import Record, RecordFile
from hopmm.readers.choices import YES, choices_in, probabilities_in, require_a_choice, standard_form
from hopmm.readers.labels import LABELLED_BY, is_unchecked
from hopmm.readers.rows import column_name


class Label(NamedTuple):
    """A row of an output, without the columns that only training needs."""

    id: str
    footage: Footage
    drive: str | None
    question: str
    answer: str
    choices: tuple[str, ...]
    confidence: float | None
    """1 for a checked row. None if the model's server gave no log-probabilities."""
    yes_probability: float | None
    is_checked: bool


class Labels:
    """An output, and the tables of checked rows that override it by id. A later one wins."""

    def __init__(
        self, path: str | os.PathLike, corrections: Sequence[str | os.PathLike] = ()
    ) -> None:
        self.path, self.labelled_by = path, ''
        self._corrections = read_corrections(corrections)
        self.rows = [self._as_label(record) for record in self.records()]
        if unmatched := self._corrections.keys() - {row.id for row in self.rows}:
            origins = some_of(self._corrections[id].origin for id in unmatched)
            if len(unmatched) == len(self._corrections):
                raise UserError(f'no correction has the id of a row in {path}: {origins}')
            message = f'corrections that are not used, as {path} has no row of their id: {origins}'
            warnings.warn(message, HopmmWarning, stacklevel=1)

    def records(self) -> Iterator[Record]:
        """Reads the output's whole rows, as they are in its file."""
        file = RecordFile(self.path, needs_questions=False, model_labels=True)
        return file.records(needs_files=False, needs_answers=False)

    def _as_label(self, record: Record) -> Label:
        cells = {column_name(key): value for key, value in record.fields.items()}
        if 'confidence' not in cells or not record.question:
            raise UserError(f'{self.path} is no output of `hopmm label`; to label it, give --model')
        self.labelled_by = self.labelled_by or str(cells.get(LABELLED_BY) or '')
        correction = self._corrections.get(record.id)
        if correction and correction.question != record.question:
            raise UserError(f'{correction.origin}: its id is another question in {record.origin}')
        source = correction or record
        with naming(source.origin):
            answer, choices = next(iter(source.references), ''), choices_in(cells)
            if is_checked := bool(correction or (answer and not is_unchecked(record))):
                require_a_choice(answer, choices)
                shares = {standard_form(answer): 1.0}
            else:
                shares = {standard_form(c): p for c, p in (probabilities_in(cells) or {}).items()}
        spelt = (each for each in choices if standard_form(each) == standard_form(answer))
        return Label(
            record.id,
            record.footage,
            record.drive,
            record.question,
            next(spelt, answer),
            choices,
            shares.get(standard_form(answer), _as_number(cells['confidence'])),
            shares.get(YES, 0.0) if shares else None,
            is_checked,
        )


def read_corrections(paths: Sequence[str | os.PathLike]) -> dict[str, Record]:
    files = map(RecordFile, paths)
    return {record.id: record for file in files for record in file.records(needs_files=False)}


def _as_number(cell: Any) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(str(cell).replace(',', '.'))):
            return number
    return None

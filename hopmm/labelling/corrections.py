"""Reads an output of `hopmm label` back, with a person's corrections in place of its answers."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from hopmm.errors import HopmmWarning, UserError, naming, some_of
from hopmm.media import Footage
from hopmm.readers import Record, RecordFile
from hopmm.readers.choices import YES, choices_in, probabilities_in, require_a_choice, standard_form
from hopmm.readers.digests import digest_of
from hopmm.readers.labels import (
    FOOTAGE_DIGEST,
    LABELLED_BY,
    MODEL_LABELLED,
    is_model_labelled,
    is_unchecked,
)
from hopmm.readers.rows import column_name
from hopmm.readers.table import relative_path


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
    footage_digest: str | None = None


class Labels:
    """An output, and the tables of checked rows that override it. A later one wins."""

    def __init__(
        self, path: str | os.PathLike, corrections: Sequence[str | os.PathLike] = ()
    ) -> None:
        self.path, self.labelled_by, self._added = path, '', list[Record]()
        self._absolute = cache(partial(relative_path, folder=None))  # one spelling for all tables
        checked = read_corrections(corrections)
        self._places = {key: place for place, each in enumerate(checked) for key in _keys(each)}
        self._checked, self._unused = checked, {*map(_window_of, checked)}
        self.rows = [
            self._as_label(record, self._correction_of(record)) for record in self.records()
        ]
        if not self.labelled_by:
            raise UserError(f'{path} is no output of `hopmm label`; to label it, give --model')
        self._add_the_rest([each for each in checked if _window_of(each) in self._unused])

    def records(self) -> Iterator[Record]:
        """Reads the output's whole rows as its file has them, and then a person's own."""
        file = RecordFile(self.path, needs_questions=False, model_labels=True)
        yield from file.records(needs_files=False, needs_answers=False)
        yield from self._added

    def _correction_of(self, record: Record) -> Record | None:
        """An id alone will not do, since it may have passed to another video."""
        places = {self._places[key] for key in _keys(record) if key in self._places}
        own, found = _digest_in(record), [self._checked[place] for place in sorted(places)]
        fitting = [each for each in found if not own or _digest_in(each) in (own, None)]
        self._unused -= {*map(_window_of, fitting)}
        return fitting[-1] if fitting else None

    def _add_the_rest(self, unused: Sequence[Record]) -> None:
        """Adds a person's own rows, and names the corrections that fit no row."""
        for record in (each for each in unused if not is_model_labelled(each)):
            self._added.append(record._replace(id=f'own{digest_of(_window_of(record))}'))
            self.rows.append(self._as_label(self._added[-1], None))
        if strays := [each.origin for each in unused if is_model_labelled(each)]:
            fault = f'no row of {self.path} is the same question about the same footage as '
            if len(strays) == len(self._checked):
                raise UserError(fault + some_of(strays))
            warnings.warn(f'not used: {fault}{some_of(strays)}', HopmmWarning, stacklevel=1)

    def _as_label(self, record: Record, correction: Record | None) -> Label:
        cells = {column_name(key): value for key, value in record.fields.items()}
        if not self.labelled_by and is_model_labelled(record):
            self.labelled_by = str(cells.get(LABELLED_BY) or MODEL_LABELLED)
        source = correction or record
        with naming(source.origin):
            answer, choices = next(iter(source.references), ''), choices_in(cells)
            if is_checked := bool(correction or (answer and not is_unchecked(record))):
                require_a_choice(answer, choices)
                shares = {standard_form(answer): 1.0}
            else:
                shares = {standard_form(c): p for c, p in (probabilities_in(cells) or {}).items()}
        images, video = tuple(map(self._absolute, record.footage.images)), record.footage.video
        spelt = (each for each in choices if standard_form(each) == standard_form(answer))
        return Label(
            record.id,
            record.footage._replace(images=images, video=video and self._absolute(video)),
            record.drive,
            record.question,
            next(spelt, answer),
            choices,
            shares.get(standard_form(answer), _as_number(cells.get('confidence'))),
            shares.get(YES, 0.0) if shares else None,
            is_checked,
            _digest_in(record),
        )


def read_corrections(paths: Sequence[str | os.PathLike]) -> list[Record]:
    return [record for path in paths for record in RecordFile(path).records(needs_files=False)]


def _keys(record: Record) -> list[tuple]:
    """A window is known by its id, and by its footage's content, which outlasts a move."""
    names = filter(None, (record.id, _digest_in(record)))
    return [
        (name, record.question, record.footage.start or 0, record.footage.end) for name in names
    ]


def _window_of(record: Record) -> tuple:
    return _digest_in(record) or record.footage.files, *_keys(record)[0]


def _digest_in(record: Record) -> str | None:
    return record.fields.get(FOOTAGE_DIGEST) or None


def _as_number(cell: Any) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(str(cell).replace(',', '.'))):
            return number
    return None

"""Reads anyone's predictions, and lines them up with the references."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import UserError, some_of
from hopmm.evaluation.benchmarks import is_scored
from hopmm.evaluation.choices import Probabilities
from hopmm.evaluation.row_identity import are_ambiguous, misplaced
from hopmm.readers import Record
from hopmm.readers.choices import probabilities_in
from hopmm.readers.labels import LABELLED_BY, MODEL_LABELLED, as_written, is_labels
from hopmm.readers.lingoqa import lingoqa_id
from hopmm.readers.rows import Row, column_name, is_spreadsheet, read_rows
from hopmm.readers.values import as_text, is_blank, require_format_version

FORMAT_VERSION = 1

_LISTED = 20
_LABELLER = re.compile(rf'{MODEL_LABELLED} by (?:.* with )?(.*) \(\w+\)')


class Predictions(NamedTuple):
    """A file's answers, in the records' order."""

    answers: list[str | None]
    finish_reasons: list[str | None]
    notes: list[str]
    probabilities: Probabilities
    labellers: set[str]
    """The models that `hopmm label` names in the file, which may be checkpoints' folders."""


def read_predictions(
    path: Path,
    records: Sequence[Record],
    allow_missing: bool = False,
    table: str | None = None,
    encoding: str | None = None,
    needs_probabilities: bool = False,
    allow_unknown: bool = False,
    ignored_ids: Collection[str] = (),
    has_ids: bool = True,
) -> Predictions:
    """Returns the answer to each record, and any notes. Duplicate rows that agree count once.

    Args:
        path: The file of predictions.
        records: The references.
        allow_missing: Whether a record may have no answer.
        table: The name of the references' table. If the predictions are for several mixed tables,
            only those with an id `TABLE/id` are used.
        encoding: The text encoding of the file.
        needs_probabilities: Whether missing or unreadable probabilities are an error. Otherwise
            unreadable ones are dropped with a note, as other tools may use the same column names.
        allow_unknown: Whether answers with unknown ids are dropped with a note, and not refused.
        ignored_ids: The ids of rows that the references have, but that are not scored.
        has_ids: False if the references' ids are only the rows' positions.
    """
    ids = dict.fromkeys(record.id for record in records).keys()
    answers: dict[str, str] = {}
    reasons: dict[str, str | None] = {}
    chances: dict[str, Mapping[str, float] | None] = {}
    conflicting, cells_of = set(), {}
    assumed: Counter[str] = Counter()
    faults_of_probabilities: list[str] = []
    rows = [
        _parse(row, is_spreadsheet(path), faults_of_probabilities)
        for row in read_rows(path, None, encoding, assumed)
    ]
    notes = [f'{path}: a {note} with --predictions-encoding' for note in assumed]
    own = [(row[0].partition('/')[2], *row[1:]) for row in rows if row[0].startswith(f'{table}/')]
    if table and own and ids.isdisjoint(name for name, *_ in rows):
        notes.append(f'{len(rows) - len(own)} answers to other tables than {table} are not scored')
        rows = own
    rows = [row for row in rows if row[0] not in ignored_ids]
    if allow_unknown and (unknown := {name for name, *_ in rows} - ids):
        notes.append(f'{len(unknown)} answers to other ids are not scored: {some_of(unknown)}')
        rows = [row for row in rows if row[0] not in unknown]
    for name, answer, cells, finish_reason, probabilities in rows:
        chances[name] = chances.get(name) or probabilities
        reasons[name] = reasons.get(name) or finish_reason
        if answers.setdefault(name, answer) != answer:
            conflicting.add(name)
        cells_of[name] = cells
    if moved := list(misplaced(cells_of, records)):
        raise UserError(
            f'{path}: {len(moved)} answers are to another question or clip than the references '
            f'have under their ids ({some_of(moved)}); if those were sorted or edited, undo that, '
            'or answer them again'
        )
    if cells_of and not has_ids and are_ambiguous(cells_of, records):
        raise UserError(
            f'{path}: the references have no "id", and nothing else shows which row an answer is '
            'for; add that column to them, or "question", "file" and "start" to the predictions'
        )
    missing = {record.id for record in records if is_scored(record)} - answers.keys()
    faults = {
        'ids with conflicting answers': conflicting,
        'ids that the references lack': answers.keys() - ids,
        'missing ids (--allow-missing counts them as wrong)': set() if allow_missing else missing,
    }
    if found := [
        f'{len(own)} {kind}: {some_of(own, _LISTED)}' for kind, own in faults.items() if own
    ]:
        remedy = '' if conflicting else '; --shared-ids scores only the ids that both files have'
        raise UserError(f'{path}: {"; ".join(found)}{remedy}')
    finish_reasons = [reasons.get(record.id) for record in records]
    notes += notes_on_cuts(finish_reasons)
    if needs_probabilities and (faults_of_probabilities or not any(chances.values())):
        lack = f'{path} has no "probabilities", which auroc and ece need'
        raise UserError(next(iter(faults_of_probabilities), lack))
    if faults_of_probabilities:
        notes.append(f'no probabilities are scored: {faults_of_probabilities[0]}')
        chances.clear()
    named = (_LABELLER.fullmatch(str(cells.get(LABELLED_BY))) for cells in cells_of.values())
    labellers = {match[1] for match in named if match}
    return Predictions(
        list(map(answers.get, ids)), finish_reasons, notes, list(map(chances.get, ids)), labellers
    )


def count_cut(finish_reasons: Sequence[str | None]) -> int | None:
    """How many answers were cut at the length limit. None if no answer says how it ended."""
    return finish_reasons.count('length') if any(finish_reasons) else None


def notes_on_cuts(finish_reasons: Sequence[str | None]) -> list[str]:
    if not (cut := count_cut(finish_reasons)):
        return []
    unknown = finish_reasons.count(None)
    rest = f', and {unknown} do not say how they ended' if unknown else ''
    return [f'{cut} of {len(finish_reasons)} answers were cut at max_new_tokens{rest}']


def check_version(cells: dict[str, Any]) -> None:
    require_format_version(cells.get('format_version') or FORMAT_VERSION, FORMAT_VERSION)


def _parse(
    row: Row, spreadsheet: bool, faults: list[str]
) -> tuple[str, str, Mapping[str, Any], str | None, Mapping[str, float] | None]:
    """Returns (id, answer, cells, finish reason, probabilities).

    An error in the probabilities is appended to `faults`, and not raised.
    """
    cells = {column_name(key): value for key, value in row.cells.items()}
    try:
        if row.fault:
            raise UserError(row.fault)
        if is_labels(cells):  # whose versions are not those of predictions
            cells = as_written(cells, spreadsheet)
            del cells['format_version']
        check_version(cells)
        if 'id' not in cells and 'segment_id' in cells:
            name = lingoqa_id(*(as_text(cells.get(k), k) for k in ('question_id', 'segment_id')))
        else:
            name = as_text(cells.get('id'), 'id')
        answer = cells.get('answer')
        is_empty = 'answer' in cells and is_blank(answer)
        reason = str(cells.get('finish_reason') or '')
        answer = '' if is_empty else as_text(answer, 'answer')
    except UserError as error:
        raise UserError(f'{row.origin}: {error}') from error
    try:
        probabilities = probabilities_in(cells)
    except UserError as error:
        probabilities = None
        faults.append(f'{row.origin}: {error}')
    return name, answer, cells, reason or None, probabilities

"""Reads anyone's predictions, and lines them up with the references."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import UserError, some_of
from hopmm.evaluation.benchmarks import is_scored
from hopmm.evaluation.choices import Probabilities
from hopmm.readers import Record
from hopmm.readers.choices import probabilities_in
from hopmm.readers.labels import from_labels, is_labels
from hopmm.readers.lingoqa import lingoqa_id
from hopmm.readers.values import as_text, is_blank, require_format_version
from hopmm.rows import Row, column_name, read_rows

FORMAT_VERSION = 1

_LISTED = 20


class Predictions(NamedTuple):
    """A file's answers, in the records' order."""

    answers: list[str | None]
    finish_reasons: list[str | None]
    notes: list[str]
    probabilities: Probabilities


def read_answers(
    path: Path,
    records: Sequence[Record],
    allow_missing: bool = False,
    table: str | None = None,
) -> tuple[list[str | None], list[str]]:
    """The answers and the notes of `read_predictions`."""
    predictions = read_predictions(path, records, allow_missing, table)
    return predictions.answers, predictions.notes


def read_predictions(
    path: Path,
    records: Sequence[Record],
    allow_missing: bool = False,
    table: str | None = None,
    encoding: str | None = None,
    needs_probabilities: bool = False,
    allow_unknown: bool = False,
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
    """
    questions = {record.id: record.question for record in records}
    answers: dict[str, str] = {}
    reasons: dict[str, str | None] = {}
    chances: dict[str, Mapping[str, float] | None] = {}
    conflicting, reworded = set(), set()
    assumed: Counter[str] = Counter()
    faults_of_probabilities: list[str] = []
    rows = [
        _parse(row, faults_of_probabilities) for row in read_rows(path, None, encoding, assumed)
    ]
    notes = [f'{path}: a {note} with --predictions-encoding' for note in assumed]
    own = [(row[0].partition('/')[2], *row[1:]) for row in rows if row[0].startswith(f'{table}/')]
    if table and own and questions.keys().isdisjoint(name for name, *_ in rows):
        notes.append(f'{len(rows) - len(own)} answers to other tables than {table} are not scored')
        rows = own
    if allow_unknown and (unknown := {name for name, *_ in rows} - questions.keys()):
        notes.append(f'{len(unknown)} answers to other ids are not scored: {some_of(unknown)}')
        rows = [row for row in rows if row[0] not in unknown]
    for name, answer, question, finish_reason, probabilities in rows:
        chances[name] = chances.get(name) or probabilities
        reasons[name] = reasons.get(name) or finish_reason
        if answers.setdefault(name, answer) != answer:
            conflicting.add(name)
        if question and questions.get(name, '') not in question:
            reworded.add(name)
    missing = {record.id for record in records if is_scored(record)} - answers.keys()
    faults = {
        'ids with conflicting answers': conflicting,
        'ids that the references lack': answers.keys() - questions.keys(),
        'missing ids (--allow-missing counts them as wrong)': set() if allow_missing else missing,
    }
    if found := [
        f'{len(ids)} {kind}: {some_of(ids, _LISTED)}' for kind, ids in faults.items() if ids
    ]:
        remedy = '' if conflicting else '; --shared-ids scores only the ids that both files have'
        raise UserError(f'{path}: {"; ".join(found)}{remedy}')
    if reworded:
        notes.append(f"{len(reworded)} questions are not the references': {some_of(reworded)}")
    finish_reasons = [reasons.get(record.id) for record in records]
    notes += notes_on_cuts(finish_reasons)
    if needs_probabilities and (faults_of_probabilities or not any(chances.values())):
        lack = f'{path} has no "probabilities", which auroc and ece need'
        raise UserError(next(iter(faults_of_probabilities), lack))
    if faults_of_probabilities:
        notes.append(f'no probabilities are scored: {faults_of_probabilities[0]}')
        chances.clear()
    ids = [record.id for record in records]
    return Predictions(
        list(map(answers.get, ids)), finish_reasons, notes, list(map(chances.get, ids))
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
    row: Row, faults: list[str]
) -> tuple[str, str, str, str | None, Mapping[str, float] | None]:
    """Returns (id, answer, question, finish reason, probabilities).

    An error in the probabilities is appended to `faults`, and not raised.
    """
    cells = {column_name(key): value for key, value in row.cells.items()}
    try:
        if row.fault:
            raise UserError(row.fault)
        cells = from_labels(cells) if is_labels(cells) else cells
        check_version(cells)
        if 'id' not in cells and 'segment_id' in cells:
            name = lingoqa_id(*(as_text(cells.get(k), k) for k in ('question_id', 'segment_id')))
        else:
            name = as_text(cells.get('id'), 'id')
        answer = cells.get('answer')
        is_empty = 'answer' in cells and is_blank(answer)
        question, reason = (str(cells.get(key) or '') for key in ('question', 'finish_reason'))
        answer = '' if is_empty else as_text(answer, 'answer')
    except UserError as error:
        raise UserError(f'{row.origin}: {error}') from error
    try:
        probabilities = probabilities_in(cells)
    except UserError as error:
        probabilities = None
        faults.append(f'{row.origin}: {error}')
    return name, answer, question, reason or None, probabilities

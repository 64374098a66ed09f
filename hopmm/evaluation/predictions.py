"""Reads anyone's predictions, and lines them up with the references.

Sorting a table may change its ids, so each prediction is checked against the row that has its id.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from hopmm.errors import UserError, naming, some_of
from hopmm.evaluation.accuracy import normalise
from hopmm.evaluation.benchmarks import is_scored
from hopmm.evaluation.choices import Probabilities
from hopmm.readers import Record
from hopmm.readers.choices import choices_in, probabilities_in
from hopmm.readers.digests import choices_as_asked, row_digest
from hopmm.readers.labels import LABELLED_BY, MODEL_LABELLED, as_written, is_labels
from hopmm.readers.lingoqa import lingoqa_id
from hopmm.readers.rows import Row, column_name, is_spreadsheet, read_rows
from hopmm.readers.values import as_text, is_blank, require_format_version

FORMAT_VERSION = 1

_LISTED = 20
_LABELLER = re.compile(rf'{MODEL_LABELLED} by (?:.* with )?(.*) \(\w+\)')
_FOLDERS = 3  # enough to tell drive/camera/0.jpg from the others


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
    if moved := list(_misplaced(cells_of, records)):
        raise UserError(
            f'{path}: {len(moved)} answers are to another question or clip than the references '
            f'have under their ids ({some_of(moved)}); if those were sorted or edited, undo that, '
            'or answer them again'
        )
    if cells_of and not has_ids and _are_ambiguous(cells_of, records):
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


def place_of(record: Record) -> dict[str, Any]:
    """Returns `file`, `start` and `end` for a prediction, which hold when the data moves."""
    footage = record.footage
    file = '/'.join(_parts(footage.files[0])[-_FOLDERS - 1 :]) if footage.files else None
    place = {'file': file, 'start': footage.start, 'end': footage.end}
    return {key: value for key, value in place.items() if value}


def _are_ambiguous(predictions: Mapping[str, Mapping], records: Sequence[Record]) -> bool:
    """Whether the predictions' columns fit two rows that have different references."""
    given = {key for cells in predictions.values() for key, cell in cells.items() if cell}
    if 'input' in given:  # a digest of the whole row
        return False
    seen: dict[Hashable, Sequence[str]] = {}
    for record in records:
        own = {'question': record.question, **place_of(record)}
        key = tuple(own.get(name) for name in ('question', 'file', 'start', 'end') if name in given)
        if seen.setdefault(key, record.references) != record.references:
            return True
    return False


def _misplaced(predictions: Mapping[str, Mapping], records: Sequence[Record]) -> Iterator[str]:
    """Yields the ids whose prediction, given as its cells, is about another question or clip."""
    files = {_parts(record.footage.files[0]) for record in records if record.footage.files}
    # Compare no more of a path than tells the references' files apart.
    depths = range(1, _FOLDERS + 2)
    depth = max(depths, key=lambda depth: len({parts[-depth:] for parts in files}))
    has_digests = any('input' in cells for cells in predictions.values())
    digests = {record.id: _digests_of(record) for record in records if has_digests}
    known = set().union(*digests.values())
    for record in records:
        cells = predictions.get(record.id, {})
        question, digest = normalise(str(cells.get('question') or '')), str(cells.get('input'))
        if (
            (question and normalise(record.question) not in question)  # it may be a whole prompt
            or (digest in known and digest not in digests[record.id])
            or _shows_another_clip(cells, record, depth)
        ):
            yield record.id


def _parse(
    row: Row, spreadsheet: bool, faults: list[str]
) -> tuple[str, str, Mapping[str, Any], str | None, Mapping[str, float] | None]:
    """Returns (id, answer, cells, finish reason, probabilities).

    An error in the probabilities is appended to `faults`, and not raised.
    """
    cells = {column_name(key): value for key, value in row.cells.items()}
    with naming(row.origin):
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
    try:
        probabilities = probabilities_in(cells)
    except UserError as error:
        probabilities = None
        faults.append(f'{row.origin}: {error}')
    return name, answer, cells, reason or None, probabilities


def _digests_of(record: Record) -> set[str]:
    """Returns what `hopmm test` may have written as `input`. None fits once the data has moved."""
    forms: list[list] = [[]]
    with suppress(UserError):
        if choices := choices_in(record.fields):
            forms += [choices_as_asked(choices, listed) for listed in (False, True)]
    return {row_digest(record, *more) for more in forms}


def _shows_another_clip(cells: Any, record: Record, depth: int) -> bool:
    footage = record.footage
    if not (footage.files and isinstance(file := cells.get('file'), str) and file):
        return False
    pairs = zip(_parts(file)[::-1][:depth], _parts(footage.files[0])[::-1], strict=False)
    # `hopmm label` writes the real end of a clip that has none, or that outlasts its video.
    has_end = footage.end and cells.get('end') and not is_labels(cells)
    times = {'start': footage.start, **({'end': footage.end} if has_end else {})}
    return any(a != b for a, b in pairs) or any(_differs(cells.get(k), v) for k, v in times.items())


def _differs(cell: Any, seconds: float | None) -> bool:
    with suppress(ValueError):  # such as 1:30, from another program
        return abs(float(str(cell or 0).replace(',', '.')) - (seconds or 0)) > 0.01
    return False


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in PureWindowsPath(path).parts if part not in ('..', '\\'))

"""The output: the journal's answers as a table, which is replaced only while it is unedited."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hopmm.engine.answer_file import how_to_go_on
from hopmm.errors import UserError
from hopmm.labelling.journal import Journal, OutputRow, journal_path
from hopmm.readers.choices import CHOICES, probability_column
from hopmm.readers.digests import digest_of
from hopmm.readers.labels import (
    CHECKED,
    FILE,
    FOOTAGE_DIGEST,
    FORMAT_VERSION,
    LABELLED_BY,
    MODEL_ANSWER,
)
from hopmm.readers.rows import column_name
from hopmm.readers.rows.writing import Table, writer_for
from hopmm.readers.stretches import STRETCH_KEYS
from hopmm.utils.files import atomic_path
from hopmm.utils.limits import MAX_CHOICES

_DIGESTS, _SETTINGS, _CHECKPOINT = 'digests of the output', 'settings', 'checkpoint'
_FIRST = (FILE, 'start', 'end', 'question', 'answer', 'confidence', CHECKED)
_LAST = (MODEL_ANSWER, 'id', FOOTAGE_DIGEST, LABELLED_BY, 'format_version')
_DECIMALS = 6


def refuse_if_edited(out: Path, journal: Journal) -> None:
    digests = journal.note(_DIGESTS)
    if not out.exists() or _file_digest(out) in (digests or ()):
        return
    if not digests:
        raise UserError(f'{out} exists, and this job has not written it; name another file')
    raise UserError(
        f'{out} has been edited, and a rerun would replace it; rename that file and run the same '
        'command again, which repeats no work. For its events or report, run: hopmm label '
        f'{out} --events FILE'
    )


def adopt_settings(
    out: Path,
    journal: Journal,
    settings: Mapping[str, Any],
    checkpoint: str,
    is_alias: Callable[[str, Any], bool],
) -> None:
    """Records the settings. One output holds the answers of only one model, window and stride.

    `is_alias` says whether a setting's earlier value is another name for its present one.
    """
    earlier = journal.note(_SETTINGS) or settings
    others = (name for name in settings if earlier[name] != settings[name])
    if changed := [name for name in others if not is_alias(name, earlier[name])]:
        was_removed = journal.note(_DIGESTS) and not out.exists()
        if not journal.is_empty and not was_removed:
            name = changed[0]
            way_on = how_to_go_on(journal.note(_CHECKPOINT), checkpoint) if name == 'model' else ''
            or_frames = ', or other --frames or --fps' * (name == 'model' and not way_on)
            raise UserError(
                f'{out} was begun with another {name} ({earlier[name]}, not {settings[name]})'
                f'{or_frames}; '
                f'{way_on}name another file, or delete {out if out.exists() else journal_path(out)}'
            )
        journal.clear()
    journal.list_as_written(out.exists())
    if not out.exists():
        journal.set_note(_DIGESTS, [])
    journal.set_note(_SETTINGS, settings)
    journal.set_note(_CHECKPOINT, checkpoint)


def write_output(out: Path, table: Table, journal: Journal) -> None:
    with atomic_path(out) as draft:
        writer_for(out)(draft, table)
        refuse_if_edited(out, journal)
        # Both digests are saved, since the process may be killed before or after the rename.
        journal.set_note(_DIGESTS, [_file_digest(path) for path in (draft, out) if path.exists()])
        journal.mark_written()
        journal.commit()


def as_table(journal: Journal, labelled_by: str) -> Table:
    lists = journal.listed_choices()
    headers = _probability_headers(lists)
    made = [*_FIRST, *headers.values()]
    made += [CHOICES] if headers else []
    made += [] if all(lists) else ['finish_reason']
    own = dict.fromkeys(name for columns in journal.listed_columns() for name in columns)
    keeps_ids = 'id' in own and all(count == 1 for count in journal.rows_by_recording())
    renamed = _kept_apart(
        [n for n in own if n != 'id' or not keeps_ids], [*made, *_LAST, *STRETCH_KEYS]
    )

    def rows() -> Iterator[dict[str, Any]]:
        for label in journal.rows():
            row = _answer_cells(label, headers)
            row.update({renamed[k]: v for k, v in label.columns.items() if k in renamed})
            row['id'] = label.columns['id'] if keeps_ids else _id_of(label)
            row[FOOTAGE_DIGEST] = label.content and f'f{label.content[:16]}'
            yield {**row, LABELLED_BY: labelled_by, 'format_version': FORMAT_VERSION}

    texts = 'question', 'answer', MODEL_ANSWER
    return Table([*made, *renamed.values(), *_LAST], rows, text_columns=texts)


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open('rb') as file:
        for block in iter(partial(file.read, 2**20), b''):
            digest.update(block)
    return digest.hexdigest()


def _probability_headers(lists: Sequence[Sequence[str]]) -> dict[str, str]:
    """Maps each probability column's `column_name` to its header.

    If there are too many distinct choices, they share the single column `probabilities`.
    """
    headers: dict[str, str] = {}
    for header in (probability_column(choice) for choices in lists for choice in choices):
        headers.setdefault(column_name(header), header)
    return headers if len(headers) <= MAX_CHOICES else {'probabilities': 'probabilities'}


def _kept_apart(own: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """Renames input columns that clash with the output's, so `answer` becomes `source_answer`."""
    used, renamed = set(map(column_name, taken)), {}
    for name in own:
        new = name
        while column_name(new) in used or (new != name and new in own):
            new = f'source_{new}'
        used.add(column_name(new))
        renamed[name] = new
    return renamed


def _answer_cells(label: OutputRow, headers: dict[str, str]) -> dict[str, Any]:
    prediction = label.prediction
    shares = {c: round(p, _DECIMALS) for c, p in (prediction.probabilities or {}).items()}
    confidence = shares.get(prediction.answer)
    if not shares and prediction.log_prob is not None:
        confidence = float(f'{math.exp(prediction.log_prob):.{_DECIMALS}g}')  # may be tiny
    asked = label.file, label.start, label.end, label.question.text
    cells = *asked, prediction.answer, confidence, ''
    row: dict[str, Any] = dict(zip(_FIRST, cells, strict=True))
    row[MODEL_ANSWER] = prediction.answer.strip() or '(empty)'  # a blank cell would mean unknown
    row.update(
        {CHOICES: list(label.question.choices) or None, 'finish_reason': prediction.finish_reason}
    )
    if 'probabilities' in headers:
        return {**row, 'probabilities': json.dumps(shares, ensure_ascii=False) if shares else None}
    return row | {headers[column_name(probability_column(c))]: p for c, p in shares.items()}


def _id_of(label: OutputRow) -> str:
    """Returns an id that is the same for any model, so that `hopmm score` can match two outputs."""
    key = [label.recording, label.start, label.end, label.question.text]
    return f'w{digest_of(key, 16)}'  # the letter keeps it text in Excel

"""Each benchmark's scoring conventions, and the files that its official scorer takes.

A reader names its benchmark in `fields`.
"""

import csv
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import UserError, naming
from hopmm.evaluation.accuracy import share_of_sentences
from hopmm.readers import Record
from hopmm.readers.drivelm import STAGES, score_tags
from hopmm.readers.rows import column_name, read_rows
from hopmm.readers.values import as_list, as_text
from hopmm.utils.files import atomic_path, write_text

_TEAM_KEYS = ('method', 'team', 'authors', 'email', 'institution', 'country')
# What pandas, and so the official scorer, reads as a missing value.
_MISSING = {'', 'NA', 'N/A', 'n/a', 'NULL', 'null', 'None', 'NaN', 'nan', '<NA>', '#N/A', '#NA'}


class Protocol(NamedTuple):
    metrics: tuple[str, ...] = ('accuracy',)
    unscaled: tuple[str, ...] = ()
    """The metrics that are not multiplied by 100."""
    tags: tuple[str, ...] = ()
    """The order of the table's rows."""


_PROTOCOLS = {
    'lingoqa': Protocol(('lingo_judge', 'bleu_4', 'meteor', 'cider')),
    # SPICE is in DRAMA's table too, but few machines have the old Java that it needs.
    'drama': Protocol(('bleu_1', 'bleu_4', 'meteor', 'rouge_l', 'cider'), unscaled=('cider',)),
    'bddx': Protocol(('cider', 'bleu_4', 'rouge_l'), tags=('Easy', 'Medium', 'Hard')),
    'drivelm': Protocol(('drivelm', 'accuracy'), tags=STAGES),
}


def protocol_of(records: Sequence[Record]) -> Protocol:
    """Returns the conventions of the records' benchmark, or else the metrics that suit them."""
    if protocol := _benchmark_protocol(records):
        return protocol
    if not (sentences := share_of_sentences(records)):
        return Protocol()
    return Protocol(('token_f1', 'accuracy') if sentences > 0.5 else ('accuracy', 'token_f1'))


def is_benchmark(records: Sequence[Record]) -> bool:
    return _benchmark_protocol(records) is not None


def is_scored(record: Record) -> bool:
    return _bddx_turn(record) != 'control'


def only_answered(records: Sequence[Record], answered: Collection[str]) -> list[Record]:
    """Keeps the records with these ids. A BDD-X action and justification are kept only together."""
    lacking = {record.id for record in records if record.id not in answered}
    for record in records:
        pair = {record.id, record.follows or ''}
        if _bddx_turn(record) == 'justification' and pair & lacking:
            lacking |= pair
    return [record for record in records if record.id not in lacking]


def scored_pairs(
    records: Sequence[Record], answers: Sequence[str | None]
) -> list[tuple[Record, str | None]]:
    """Pairs records with answers. BDD-X's two turns are joined, and its control turns dropped."""
    pairs: list[tuple[Record, str | None]] = []
    for record, answer in zip(records, answers, strict=True):
        if _bddx_turn(record) == 'justification':
            if not pairs or pairs[-1][0].id != record.follows:
                raise UserError(f'{record.origin}: this justification follows no action')
            action, said = pairs.pop()
            joined = action._replace(
                question=f'{action.question}\n{record.question}',
                references=[f'{action.references[0]} {text}' for text in record.references],
            )
            pairs.append((joined, None if None in (said, answer) else f'{said} {answer}'.strip()))
        elif is_scored(record):
            pairs.append((record, answer))
    return pairs


def team_for(submission: str | None, team: str | None, out: str | None) -> dict[str, Any]:
    """Reads the team's details, or returns an empty dict if no submission was requested."""
    if (submission or team) and not (submission and team and out):
        raise UserError('a submission needs all of --submission, --team and --out')
    return read_team(Path(team)) if team else {}


def read_team(path: Path) -> dict[str, Any]:
    """One JSON object with `_TEAM_KEYS`. `authors` is a list of names, or one name."""
    rows = list(read_rows(path))
    for row in rows:
        if row.fault:
            raise UserError(f'{row.origin}: {row.fault}')
    wanted = f'it must be one JSON object with {", ".join(_TEAM_KEYS)}'
    if len(rows) != 1:
        raise UserError(f'{path} has {len(rows)} rows; {wanted}')
    cells = {column_name(key): value for key, value in rows[0].cells.items()}
    if unknown := cells.keys() - _TEAM_KEYS:
        raise UserError(f'{path}: unknown key {min(unknown)!r}; {wanted}')
    with naming(path):
        authors = [as_text(name, 'authors') for name in as_list(cells.get('authors')) or [None]]
        return {k: authors if k == 'authors' else as_text(cells.get(k), k) for k in _TEAM_KEYS}


def write_submission(
    path: Path, team: Mapping[str, Any], records: Sequence[Record], answers: Sequence[str]
) -> None:
    """Writes the submission in ASCII, so that `json.load` reads it in any locale."""
    results = [
        {'id': record.id, 'question': record.question, 'answer': answer}
        for record, answer in zip(records, answers, strict=True)
    ]
    write_text(path, json.dumps({**team, 'results': results}, indent=2) + '\n')


def write_lingoqa_csv(path: Path, records: Sequence[Record], answers: Sequence[str]) -> None:
    """Writes the official scorer's CSV. The scorer needs `question`, though its README omits it."""
    with atomic_path(path) as draft, draft.open('w', encoding='utf-8', newline='') as file:
        writer = csv.writer(file)
        writer.writerow(['question_id', 'segment_id', 'question', 'answer'])
        for record, answer in zip(records, answers, strict=True):
            if 'question_id' not in record.fields or record.clip is None:
                raise UserError(f'{record.origin}: not LingoQA, so it has no ids for {path}')
            cells = (str(record.fields['question_id']), record.clip, record.question, answer)
            writer.writerow(map(_as_text_cell, cells))


def _benchmark_protocol(records: Sequence[Record]) -> Protocol | None:
    # DriveLM's training file has no score tags. If only some rows lack them, the metric says so.
    if all(record.tag in STAGES for record in records) and any(map(score_tags, records)):
        return _PROTOCOLS['drivelm']
    names = {_benchmark_of(record) for record in records}
    return _PROTOCOLS.get(names.pop()) if len(names) == 1 else None


def _benchmark_of(record: Record) -> str:
    return str(record.fields.get('benchmark'))


def _bddx_turn(record: Record) -> str | None:
    return record.fields.get('turn') if _benchmark_of(record) == 'bddx' else None


def _as_text_cell(text: str) -> str:
    """Prefixes a space to a cell that would read as a formula or as NaN. The judge strips it."""
    return f' {text}' if text in _MISSING or text.startswith(tuple('=+-@\t\r\n')) else text

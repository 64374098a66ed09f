"""The `submission.json` that DriveLM's leaderboard takes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.readers import Record
from hopmm.readers.rows import column_name, read_rows
from hopmm.readers.values import as_list, as_text
from hopmm.utils.files import write_text

TEAM_KEYS = ('method', 'team', 'authors', 'email', 'institution', 'country')


def team_for(submission: str | None, team: str | None, out: str | None) -> dict[str, Any]:
    """Reads the team's details, or returns an empty dict if no submission was requested."""
    if (submission or team) and not (submission and team and out):
        raise UserError('a submission needs all of --submission, --team and --out')
    return read_team(Path(team)) if team else {}


def read_team(path: Path) -> dict[str, Any]:
    """One JSON object with `TEAM_KEYS`. `authors` is a list of names, or one name."""
    rows = list(read_rows(path))
    for row in rows:
        if row.fault:
            raise UserError(f'{row.origin}: {row.fault}')
    wanted = f'it must be one JSON object with {", ".join(TEAM_KEYS)}'
    if len(rows) != 1:
        raise UserError(f'{path} has {len(rows)} rows; {wanted}')
    cells = {column_name(key): value for key, value in rows[0].cells.items()}
    if unknown := cells.keys() - TEAM_KEYS:
        raise UserError(f'{path}: unknown key {min(unknown)!r}; {wanted}')
    try:
        authors = [as_text(name, 'authors') for name in as_list(cells.get('authors')) or [None]]
        return {k: authors if k == 'authors' else as_text(cells.get(k), k) for k in TEAM_KEYS}
    except UserError as error:
        raise UserError(f'{path}: {error}') from error


def write_submission(
    path: Path, team: Mapping[str, Any], records: Sequence[Record], answers: Sequence[str]
) -> None:
    """Writes the submission in ASCII, so that `json.load` reads it in any locale."""
    results = [
        {'id': record.id, 'question': record.question, 'answer': answer}
        for record, answer in zip(records, answers, strict=True)
    ]
    write_text(path, json.dumps({**team, 'results': results}, indent=2) + '\n')

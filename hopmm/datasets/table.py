"""Reads hopmm's own table, as JSON Lines, into records."""

import json
import os
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from hopmm.datasets.records import Record, as_history, as_text
from hopmm.errors import UserError

_LABELS = ('clip', 'drive', 'tag')
_COLUMNS = {'id', 'images', 'question', 'answer', 'history', *_LABELS}
# As fields, these would silently turn a row into a question without frames.
_FRAME_LOOKALIKES = {'images', 'image', 'img', 'frames', 'video', 'videos'}


def read_table(path: str | os.PathLike) -> list[Record]:
    """Every row becomes a record, or an error names its line."""
    path = Path(path)
    records: dict[str, Record] = {}
    has_images_column = False
    # Not splitlines(): it also splits at characters that JSON allows inside a string.
    for number, line in enumerate(_read_text(path).split('\n'), start=1):
        if not line.strip():
            continue
        origin = f'{path}, line {number}'
        try:
            row = _parse(line)
            record = _to_record(row, path.parent, default_id=str(len(records)))
        except UserError as error:
            raise UserError(f'{origin}: {error}') from error
        if twin := records.get(record['id']):
            raise UserError(f'{origin}: id {record["id"]!r} is already used at {twin["origin"]}')
        records[record['id']] = {**record, 'origin': origin}
        has_images_column |= 'images' in row
    if not records:
        raise UserError(f'{path}: the table has no rows')
    if not has_images_column:
        raise UserError(f'{path}: no row has "images"; for text only, write "images": []')
    return list(records.values())


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(
            f'{path}: {error.strerror}; check ann_file, and $HOPMM_DATA for the shipped configs'
        ) from error
    text = from_bytes(data, cp_isolation=['utf_8', 'utf_16', 'cp1252']).best()
    if text is None:
        raise UserError(f'{path}: not text; save the table as JSON Lines in UTF-8')
    return str(text)


def _parse(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(
            f'not JSON ({error.msg}, column {error.colno}); a table has one object a line'
        ) from error
    if not isinstance(row, dict):
        raise UserError('not a JSON object; a table has one object a line')
    return row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise UserError(f'"{max(keys, key=keys.count)}" is given twice')
    return row


def _to_record(row: dict[str, Any], folder: Path, default_id: str) -> Record:
    fields = {key: value for key, value in row.items() if key not in _COLUMNS}
    images = [as_text(image, 'images') for image in _as_list(row.get('images'))]
    for key, value in fields.items():
        name = key.strip().lower()
        if name in _COLUMNS and name not in row:
            raise UserError(f'write "{key}" as "{name}"')
        if name in _FRAME_LOOKALIKES and value and not images:
            raise UserError(f'"{key}" is not read; list the frames\' image files under "images"')
    paths = [os.path.join(folder, image.replace('\\', '/')) for image in images]
    for path in paths:
        if not os.path.isfile(path):
            raise UserError(f"no image {path}; relative paths start at the table's folder")
    answers = _as_list(row.get('answer')) or [None]
    return {
        'id': default_id if row.get('id') is None else as_text(row['id'], 'id'),
        'images': paths,
        'question': as_text(row.get('question'), 'question'),
        'references': [as_text(answer, 'answer') for answer in answers],
        'history': as_history(row.get('history')),
        **{key: None if row.get(key) in (None, '') else as_text(row[key], key) for key in _LABELS},
        'fields': fields,
    }


def _as_list(value: Any) -> list:
    return [] if value is None else value if isinstance(value, list) else [value]

"""Reads the output of `hopmm label`, and tells the rows that a person has checked from guesses."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hopmm.errors import UserError
from hopmm.media.footage import is_image, is_video
from hopmm.readers.choices import CHOICES, probabilities_in
from hopmm.readers.record import Record
from hopmm.readers.rows import column_name
from hopmm.readers.rows.writing import unescape
from hopmm.readers.values import as_list, is_blank, require_format_version, spelt_answers

FORMAT_VERSION = 2
"""Version 1 had neither `checked` nor `model_answer`."""
FILE, CHECKED, MODEL_ANSWER, LABELLED_BY = 'file', 'checked', 'model_answer', 'labelled_by'
MODEL_LABELLED, FOOTAGE_DIGEST = 'model-labelled', 'footage_digest'
FRAME_COLUMNS = ('video', 'images', 'image')

# A spreadsheet saves TRUE and FALSE in its own language.
_FALSE = (
    'false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş ложь'
)
_TICKS = 'x y yes ok checked done 1 true ✓ ✔ ☑ ✅ √ ☒ 🗸 ja oui si sí sì sim да 是 wahr vrai '
_TICKS += 'verdadero verdadeiro vero waar sant sand sann tosi prawda pravda igaz doğru истина'
_NO_TICKS = f'n no unchecked 0 ☐ nein non nee não нет 否 {_FALSE}'
FALSE = frozenset(_FALSE.split())
IS_TICK = dict.fromkeys(_TICKS.split(), True) | dict.fromkeys(_NO_TICKS.split(), False)


def is_labels(cells: dict[str, Any]) -> bool:
    return LABELLED_BY in cells and 'format_version' in cells


def version_in(cells: Mapping[str, Any]) -> int | None:
    version = cells.get('format_version')
    return None if is_blank(version) else require_format_version(version, FORMAT_VERSION)


def as_written(cells: dict[str, Any], spreadsheet: bool) -> dict[str, Any]:
    """Checks the format version of a row from `hopmm label`, and undoes a spreadsheet's changes."""
    is_version_1 = version_in(cells) == 1
    if not spreadsheet:
        return cells
    plain = {k: unescape(v, is_version_1) if isinstance(v, str) else v for k, v in cells.items()}
    for key in ('start', 'end'):  # hopmm writes no thousands separator, so 10,043 is 10.043
        if is_labels(cells) and re.fullmatch(r'\d+,\d+', str(plain.get(key))):
            plain[key] = plain[key].replace(',', '.')
    return plain


def with_file_as_frames(
    cells: dict[str, Any], any_suffix: bool, spreadsheet: bool
) -> dict[str, Any] | None:
    """Moves a row's `file` to `images` or `video`. Returns None unless it alone names the frames.

    If the row has no `drive` column, each file counts as its own drive.
    """
    keys = {column_name(key): key for key in cells}
    name = cells[keys[FILE]] if FILE in keys else None
    if not isinstance(name, str) or not name.strip() or keys.keys() & FRAME_COLUMNS:
        return None
    if not (any_suffix or is_video(name.strip()) or is_image(name.strip())):
        return None
    row = dict(as_written(cells, spreadsheet))
    name = row.pop(keys[FILE]).strip()
    drive = {} if 'drive' in keys else {'drive': name}
    return {**row, 'images' if is_image(name) else 'video': [name], **drive}


def is_unchecked(record: Record) -> bool:
    """Whether a model gave the record's answer, and nobody has changed it or ticked its row."""
    if not is_model_labelled(record):
        return False
    cells = _cells_of(record)
    if CHECKED in cells and _is_tick(cells[CHECKED]):
        return False
    guesses = _guesses_in(cells)
    if not guesses or not record.references:
        return True
    return _wording(list(record.references)) in map(_wording, guesses)


def is_model_labelled(record: Record) -> bool:
    """Whether a row is from `hopmm label`. People delete columns, so any of three signs will do."""
    cells = _cells_of(record)
    has_shares = CHOICES in cells and any(key.startswith('p_') for key in cells)
    return (
        str(cells.get(LABELLED_BY)).startswith(MODEL_LABELLED)
        or (MODEL_ANSWER in cells and CHECKED in map(column_name, record.fields))
        or ('confidence' in cells and (has_shares or 'finish_reason' in cells))
    )


def _cells_of(record: Record) -> dict[str, Any]:
    return {column_name(str(k)): v for k, v in record.fields.items() if not is_blank(v)}


def _is_tick(cell: Any) -> bool:
    if (word := _plain(cell).rstrip('\ufe0e\ufe0f')) not in IS_TICK:  # these select emoji style
        raise UserError(f'"{CHECKED}" is {cell!r:.40}; write x if the answer is right, or nothing')
    return IS_TICK[word]


def _guesses_in(cells: Mapping[str, Any]) -> list[Any]:
    """Returns what the model may have answered: several in a tie, and none if it is unknown."""
    if MODEL_ANSWER in cells and version_in(cells) != 1:
        return [cells[MODEL_ANSWER]]
    headers = [key.removeprefix('p_') for key in cells if key.startswith('p_')]
    with suppress(UserError):
        shares = probabilities_in({CHOICES: headers, **cells}) or {}
        return [choice for choice, share in shares.items() if share == max(shares.values())]
    return []


def _wording(answers: Any) -> list[str]:
    return [_plain(each) for answer in as_list(answers) for each in as_list(spelt_answers(answer))]


def _plain(cell: Any) -> str:
    """Drops what saving a table may change: case, spacing, a final stop and a number's format."""
    text = str(cell).strip().lstrip("'").rstrip('.')
    with suppress(ValueError):
        return f'{float(text.replace(",", ".")):.15g}'
    return column_name(text) or text

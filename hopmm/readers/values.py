"""Parses the values of cells into text, lists and seconds."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.readers.findings.cells import is_findings_column, quoted_names
from hopmm.readers.findings.listed import as_entries
from hopmm.readers.rows import column_name
from hopmm.utils.limits import MAX_CHARACTERS

# A comma before exactly three digits may separate thousands, unless it is in 00:00:02,500.
_SECONDS = re.compile(
    r'(?:(?:(\d+):)?(\d+):)?((?:\d+(?:\.\d*|,(?(2)|(?!\d{3}\b))\d+)?|\.\d+)(?:[eE][+-]?\d+)?)\s*s?'
)
_MAX_SECONDS = 1e300  # what a float still holds
_STRING = r'"(?:[^"\\]|\\.)*"|' r"'(?:[^'\\]|\\.)*'"
_STRINGS = re.compile(rf'\[\s*(?:(?:{_STRING})\s*)+\]')
# If such a column were kept as an ordinary field, its row would silently become text-only.
_LIKE_FRAMES = re.compile(
    r'(img|image|picture|photo|frame|video)s?(_?(path|file|name|url)s?|_?\d+)?'
)
# Paths are split only after a file extension, because a name may contain these separators.
_BETWEEN_IMAGES = re.compile(r'(?i)(\.(?:jpe?g|png|webp|bmp|tiff?))(?:\s*[;|,\n]\s*|\s+)')


def is_blank(value: Any) -> bool:
    """Whether a value is None, blank text, or the NaN or NA that pandas has for a missing value."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == 'NAType' or value != value


def as_text(value: Any, name: str) -> str:
    """Returns stripped text. Integers are converted; other types are ambiguous and are refused."""
    if not isinstance(value, str):
        if isinstance(value, int) and not isinstance(value, bool):
            return str(value)
        if is_blank(value):
            raise UserError(f'"{name}" is missing')
        raise UserError(f'"{name}" must be text in quotes, not {value!r:.70}')
    if len(value) > MAX_CHARACTERS:
        raise UserError(f'"{name}" has {len(value)} characters, and the limit is {MAX_CHARACTERS}')
    if not (text := value.strip()):
        raise UserError(f'"{name}" is empty')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f'"{name}" has a broken character at position {error.start}') from error
    return text


def as_label(value: Any, name: str) -> str | None:
    if is_blank(value):
        return None
    is_whole = isinstance(value, float) and value.is_integer()  # pandas casts integers with gaps
    return as_text(int(value) if is_whole else value, name)


def require_format_version(found: Any, latest: int) -> int:
    """Reads a cell with a format version, in which a spreadsheet may have turned 1 into 1.0."""
    for version in range(1, latest + 1):
        if re.fullmatch(rf'{version}([.,]0+)?', str(found).strip()):
            return version
    raise UserError(f'format version {found}, and this hopmm reads up to {latest}; upgrade')


def as_list(value: Any) -> list:
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def as_mapping(value: Any) -> Mapping[str, Any]:
    """Returns a dict, parsing JSON text if needed. Any other value gives an empty dict."""
    if isinstance(value, str) and value.lstrip().startswith('{'):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value if isinstance(value, Mapping) else {}


def as_seconds(value: Any, name: str) -> float | None:
    """Parses seconds from a value such as 90, 90.5, "90,5" or "1:30.5"."""
    if is_blank(value):
        return None
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MAX_SECONDS:
        return float(value)
    if isinstance(value, str) and (match := _SECONDS.fullmatch(value.strip())):
        hours, minutes, seconds = (float(part.replace(',', '.')) for part in match.groups('0'))
        if (total := 3600 * hours + 60 * minutes + seconds) < _MAX_SECONDS:
            return total
    raise UserError(f'"{name}" must be seconds, such as 90.5 or the text 1:30.5, not {value!r:.70}')


def as_times(value: Any) -> tuple:
    return tuple(as_seconds(time, 'times') for time in as_items(value))


def as_cameras(value: Any) -> tuple[str, ...]:
    return tuple(as_text(camera, 'cameras') for camera in as_items(value))


def as_items(value: Any) -> list:
    """Like `as_list`, but also accepts a tuple or an array from a Python caller."""
    value = value.tolist() if hasattr(value, 'tolist') else value
    return list(value) if isinstance(value, tuple) else as_list(value)


def as_history(turns: Any) -> list[tuple[str, str]]:
    """Earlier turns, each a (question, answer) pair or a dict with those two keys."""
    history = []
    for turn in turns if isinstance(turns, list | tuple) else as_list(turns):
        pair: Any = (
            (turn.get('question'), turn.get('answer')) if isinstance(turn, Mapping) else turn
        )
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UserError(f'"history" must list [question, answer] pairs, not {turn!r:.60}')
        question, answer = pair
        # A model's own earlier answer may be empty.
        answer = '' if answer == '' else as_text(answer, 'history')
        history.append((as_text(question, 'history'), answer))
    return history


def as_fields(pairs: Sequence[str]) -> dict[str, Any]:
    """Parses `COLUMN=VALUE` strings. Values stay text, except for lists of findings."""
    for pair in pairs:
        if '=' not in pair:
            raise UserError(f'write the field {pair} as COLUMN=VALUE')
    fields: dict[str, Any] = dict(pair.split('=', 1) for pair in pairs)
    for key in filter(is_findings_column, fields):
        with suppress(UserError):  # it may name a file; the findings reader reports any error
            entries = as_entries(fields[key])
            fields[key] = fields[key] if any(isinstance(x, str) for x in entries) else entries
    return fields


def spelt_list(cell: Any) -> list | None:
    """Parses a cell that holds a list in JSON, Python or NumPy notation. Otherwise returns None."""
    if isinstance(cell, str) and cell.lstrip().startswith('[') and len(cell) <= MAX_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if _STRINGS.fullmatch(cell.strip()):  # NumPy omits commas, so Python would concatenate
                return list(map(ast.literal_eval, re.findall(_STRING, cell)))
            if isinstance(value := ast.literal_eval(cell.strip()), list):
                return value
    return None


def spelt_answers(cell: Any) -> Any:
    """Parses a cell that lists several references. `[120, 40]` stays one answer, a point."""
    spelt = spelt_list(cell)
    return spelt if spelt and all(isinstance(x, str) for x in spelt) else cell


@lru_cache(maxsize=2**10)
def split_paths(cell: str) -> list[str]:
    """The images that a spreadsheet's cell lists."""
    if cell.lstrip().startswith('[') and ((names := quoted_names(cell)) or not cell.strip('[] ')):
        return names
    return [name for name in _BETWEEN_IMAGES.sub('\\1\n', cell).split('\n') if name.strip()]


def refuse_lookalikes(fields: Mapping[str, Any], footage: Footage) -> None:
    """Refuses a field that was plainly meant to give the frames of a row that has none."""
    if footage.files:
        return
    for key, value in fields.items():
        if value and _LIKE_FRAMES.fullmatch(column_name(key)):
            raise UserError(f'"{key}" is not read; give the files under "images" or "video"')

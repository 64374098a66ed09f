"""JSON Lines, a JSON list, or one JSON object. The content decides, not the suffix."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.readers.rows.row import Row
from hopmm.readers.rows.text import lines_of

_SPACE = re.compile(r'[\s\ufeff]*')
_OPENS_LIST = re.compile(r'\s*\[')
_LIST_A_LINE = re.compile(r'\s*\[[^\r\n]*\][ \t]*[\r\n]\s*[\[{]')
_OPENS_INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*[\r\n]')


def read_json(path: Path, text: str) -> Iterator[Row]:
    is_list = _OPENS_LIST.match(text) and not _LIST_A_LINE.match(text)
    if is_list or _OPENS_INDENTED_OBJECT.match(text):
        return _read_document(path, text)
    return _read_lines(str(path), text)


def _read_lines(path: str, text: str) -> Iterator[Row]:
    for number, line in enumerate(lines_of(text), start=1):
        if line.isspace():
            continue
        origin = f'{path}, line {number}'
        try:
            yield _as_row(origin, _DECODER.decode(line), 'line')
        except json.JSONDecodeError as error:
            yield Row(origin, {}, f'not JSON ({error.msg}, column {error.pos + 1})')
        except (ValueError, RecursionError) as error:
            yield Row(origin, {}, str(error))


def _read_document(path: Path, text: str) -> Iterator[Row]:
    """Parses one item at a time, so that a long list is never held in memory as objects."""
    opening = _OPENS_LIST.match(text)
    position, number = _skip(text, opening.end() if opening else 0), 1
    try:
        while text[position : position + 1] != (']' if opening else ''):
            value, position = _DECODER.raw_decode(text, position)
            yield _as_row(f'{path}, item {number}', value, 'item')
            position, number = _skip(text, position), number + 1
            if opening and text.startswith(',', position):
                position = _skip(text, position + 1)
        if _skip(text, position + 1) < len(text):
            raise json.JSONDecodeError('text after the list', text, position + 1)
    except json.JSONDecodeError as error:
        raise UserError(
            f'{path}, line {error.lineno}: not JSON ({error.msg}, column {error.colno})'
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f'{path}, item {number}: {error}') from error


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _as_row(origin: str, value: Any, unit: str) -> Row:
    if isinstance(value, dict):
        return Row(origin, value)
    return Row(origin, {}, f'not a JSON object; each {unit} must be an object, with named columns')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'"{max(keys, key=keys.count)}" is given twice')
    return cells


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)

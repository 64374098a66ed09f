"""Text files in any encoding, and the rows in them: CSV, TSV, JSON and JSON Lines."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import chardet

from hopmm.errors import UserError
from hopmm.readers.rows.row import HEADER_WITHIN, Lines, Row, is_header, no_header, under_header

GUESSED = 'by a guess; if its letters come out wrong, name its encoding'

_BLOCK = 2**18
_NAME_IT = 'save it as UTF-8, or name its encoding, such as cp1251 or gbk'
_QUOTING = 'a cell that starts with a quote must end with one, and a quote inside is written twice'

_SPACE = re.compile(r'[\s\ufeff]*')
_OPENS_LIST = re.compile(r'\s*\[')
_LIST_A_LINE = re.compile(r'\s*\[[^\r\n]*\][ \t]*[\r\n]\s*[\[{]')
_OPENS_INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*[\r\n]')


def read_text(path: Path, encoding: str | None = None, notes: Counter[str] | None = None) -> str:
    """Reads a text file. A detected encoding other than UTF-8 is named in `notes`."""
    content, is_guess = path.read_bytes(), encoding is None
    if is_guess:
        # The two that are left out would give another meaning to plain ASCII.
        encoding = chardet.detect(
            content, max_bytes=len(content) + 1, exclude_encodings=['utf-7', 'hz']
        )['encoding']
    if encoding is None:
        raise UserError(f'{path}: not text; {_NAME_IT}')
    if is_guess and notes is not None and not encoding.lower().startswith(('ascii', 'utf-8')):
        notes[f'file read as {encoding}, {GUESSED}'] += 1
    try:
        return content.decode(encoding).removeprefix('\ufeff')
    except UnicodeError as error:
        raise UserError(f'{path}: not text in {encoding} ({error}); {_NAME_IT}') from error
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f'{path}: unknown encoding {encoding!r}; {_NAME_IT}') from error


def lines_of(text: str) -> Iterator[str]:
    """Yields the lines with their endings, a block at a time to avoid copying the whole text."""
    start = 0
    while start < len(text):
        end = text.find('\n', start + _BLOCK) + 1 or len(text)
        # Files that were joined by `cat` keep their byte order marks.
        block = text[start:end].removeprefix('\ufeff').replace('\n\ufeff', '\n')
        # Not splitlines(): it also splits at characters that a cell or a JSON string may hold.
        yield from io.StringIO(block, newline='')
        start = end


def read_delimited(path: Path, text: str, key_columns: Collection[str]) -> Iterator[Row]:
    for top, line in enumerate(islice(lines_of(text), HEADER_WITHIN)):
        for delimiter in ',;\t|':
            with suppress(csv.Error):
                header = next(
                    csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
                )
                if is_header(header, key_columns):
                    lines = islice(lines_of(text), top, None)
                    return under_header(_split(str(path), lines, top, delimiter, len(header)))
    raise UserError(f'{path}: {no_header(key_columns)}')


def read_json(path: Path, text: str) -> Iterator[Row]:
    """Reads JSON Lines, a list, or one object. The content decides, not the suffix."""
    is_list = _OPENS_LIST.match(text) and not _LIST_A_LINE.match(text)
    if is_list or _OPENS_INDENTED_OBJECT.match(text):
        return _read_document(path, text)
    return _read_lines(str(path), text)


def _split(path: str, lines: Iterable[str], top: int, delimiter: str, width: int) -> Lines:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        before = reader.line_num
        origin = f'{path}, line {top + before + 1}'
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield Row(origin, {}, f'{error}; {_QUOTING}')
            continue
        # Many programs write TSV without quoting, and two stray quotes then join the rows between.
        if delimiter == '\t' and any('\t' in cell and '\n' in cell for cell in cells):
            yield Row(origin, {}, f'a cell runs on to line {top + reader.line_num}; {_QUOTING}')
        elif len(cells) > width and cells[width - 1].strip():
            fault = f'{len(cells)} cells under {width} columns; quote text that holds {delimiter!r}'
            yield Row(origin, {}, fault)
        else:
            yield origin, cells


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

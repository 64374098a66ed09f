"""CSV, TSV and Excel: a grid of text, with a header somewhere near its top."""

import csv
import datetime
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hopmm.errors import UserError, first_line
from hopmm.extras import import_extra
from hopmm.rows.row import Row, column_name
from hopmm.rows.text import lines_of, read_text

_HEADER_WITHIN = 50
_LANDMARKS = {'id', 'question', 'answer', 'images', 'image', 'video', 'question_id'}
_LANDMARKS |= {'input.video', 'answer.1start'}  # BDD-X
_NO_HEADER = (
    f'no header in the first {_HEADER_WITHIN} rows; name the columns, such as id, images, '
    'question and answer'
)
_PLAIN_NUMBER_FORMAT = re.compile(r'(0+)(?:\.(0+))?(%?)')

_Cells = list[Any]


def read_delimited(path: Path) -> Iterator[Row]:
    text = read_text(path)
    for top, line in enumerate(islice(lines_of(text), _HEADER_WITHIN)):
        for delimiter in ',;\t|':
            with suppress(csv.Error):
                if _is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                    lines = islice(lines_of(text), top, None)
                    return _under_header(_split_lines(str(path), lines, top, delimiter))
    raise UserError(f'{path}: {_NO_HEADER}')


def read_workbook(path: Path, sheet: str | None) -> Iterator[Row]:
    openpyxl = import_extra('openpyxl', 'tables', f'{path}: Excel')
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except Exception as error:  # whatever its zip and XML parsers meet
        raise UserError(f'{path}: cannot be read as a workbook: {first_line(error)}') from error
    try:
        tops: dict[str, int] = {}
        for page in book.worksheets:
            page.reset_dimensions()  # some programs state too small a size, which would cut rows
            for top, cells in enumerate(islice(page.rows, _HEADER_WITHIN)):
                if _is_header([_as_shown(cell) for cell in cells]):
                    tops.setdefault(page.title, top)
        if not tops:
            raise UserError(f'{path}: {_NO_HEADER}')
        if sheet not in tops and (sheet is not None or len(tops) > 1):
            raise UserError(f'{path}: set `split` to the sheet to read: {", ".join(tops)}')
        sheet = sheet or next(iter(tops))
        yield from _under_header(
            (f'{path}, row {number}', [_as_shown(cell) for cell in cells])
            for number, cells in islice(enumerate(book[sheet].rows, start=1), tops[sheet], None)
        )
    finally:
        book.close()


def _is_header(cells: _Cells) -> bool:
    return len(_LANDMARKS & {column_name(str(cell)) for cell in cells}) >= 2


def _split_lines(
    path: str, lines: Iterable[str], top: int, delimiter: str
) -> Iterator[tuple[str, _Cells]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    origin = f'{path}, line {top + 1}'
    try:
        for cells in reader:
            yield origin, cells
            origin = f'{path}, line {top + reader.line_num + 1}'
    except csv.Error as error:
        raise UserError(
            f'{origin}: {error}; a cell that starts with a quote must end with one, and a quote '
            'inside it is written twice'
        ) from error


def _under_header(grid: Iterator[tuple[str, _Cells]]) -> Iterator[Row]:
    header_origin, header = next(grid)
    names = ['' if str(cell).startswith('Unnamed: ') else str(cell).strip() for cell in header]
    keys = [column_name(name) for name in names if name]
    if len(set(keys)) < len(keys):
        raise UserError(f'{header_origin}: the column "{max(keys, key=keys.count)}" is there twice')
    first = next(index for index, name in enumerate(names) if name)  # before it, pandas' index
    unnamed = [index for index, name in enumerate(names) if index > first and not name]
    for origin, cells in grid:
        if cells == header or not any(map(_is_filled, cells)):  # joined exports repeat the header
            continue
        beyond = [cells[index] for index in unnamed if index < len(cells)] + cells[len(names) :]
        if stray := next(filter(_is_filled, beyond), None):
            fault = (
                f'{stray!r:.40} is in no named column; put text that holds the separator in '
                'quotes, or name the column'
            )
            yield Row(origin, {}, fault)
        else:
            named = dict(zip(names, cells, strict=False))
            named.pop('', None)
            yield Row(origin, named)


def _is_filled(cell: Any) -> bool:
    return bool(str(cell).strip())


def _as_shown(cell: Any) -> Any:
    """A number as the sheet shows it: 007, 50% or 2.50. Dates and errors are not text."""
    value = cell.value
    if value is None:
        return ''
    if cell.data_type == 'e':
        return ValueError(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str | datetime.date | datetime.time | datetime.timedelta):
        return value
    if style := _PLAIN_NUMBER_FORMAT.fullmatch(cell.number_format):
        digits, decimals, percent = len(style[1]), len(style[2] or ''), style[3]
        width = digits + (decimals and decimals + 1)
        return f'{value * (100 if percent else 1):0{width}.{decimals}f}{percent}'
    return str(value) if isinstance(value, int) else f'{value:.15g}'

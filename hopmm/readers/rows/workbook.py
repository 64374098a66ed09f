"""Excel's xlsx."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from hopmm.errors import UserError, first_line, import_extra
from hopmm.readers.rows.row import HEADER_WITHIN, Row, is_header, no_header, under_header
from hopmm.utils.limits import MAX_CELL_BYTES, MAX_WORKBOOK_BYTES

_PLAIN_NUMBER_FORMAT = re.compile(r'(0+)(?:\.(0+))?(%?)')
_MERGED = re.compile(rb'mergeCell\s+ref=["\']([A-Z]+\d+:[A-Z]+\d+)')
_LAST_EDGE_OF_TEXT = re.compile(rb'(?s).*<(/?)(?:\w+:)?(?:si|is)>')  # shared or inline


def read_workbook(
    path: Path, sheet: str | None, key_columns: Collection[str] = ()
) -> Iterator[Row]:
    load = import_extra('openpyxl', 'tables', f'{path}: Excel').load_workbook
    try:
        merged = _scan_parts(path)
        # The second copy, with formulas, tells an empty cell from a formula without a result.
        with (
            closing(load(path, read_only=True, data_only=True)) as values,
            closing(load(path, read_only=True)) as formulas,
        ):
            sheet, top = _choose_sheet(path, values, sheet, key_columns)
            rows = zip(_rows_of(values[sheet]), _rows_of(formulas[sheet]), strict=True)
            shown = (list(map(_as_shown, *views)) for views in rows)
            ranges = merged.get(values[sheet]._worksheet_path, [])
            lines = _fill_merged(islice(enumerate(shown, start=1), top, None), ranges, top + 1)
            yield from under_header(
                ((f'{path}, row {number}', cells) for number, cells in lines), is_trimmed=True
            )
    except UserError:
        raise
    except Exception as error:  # whatever its zip and XML parsers meet
        raise UserError(f'{path}: cannot be read as a workbook: {first_line(error)}') from error


def _scan_parts(path: Path) -> dict[str, list[str]]:
    """Refuses a workbook past the limits. Returns each part's merged ranges, such as `B2:B3`.

    openpyxl's streaming mode can do neither.
    """
    with ZipFile(path) as archive:
        # Pictures and macros are never unpacked.
        parts = [p for p in archive.infolist() if not re.search(r'/media/|\.bin$', p.filename)]
        if (size := sum(part.file_size for part in parts)) > MAX_WORKBOOK_BYTES:
            raise UserError(
                f'{path}: {size // 10**6:,} MB once unpacked, and the limit is '
                f'{MAX_WORKBOOK_BYTES // 10**6:,} MB; save it as CSV or parquet'
            )
        names = [part.filename for part in parts if part.filename.endswith('.xml')]
        return {name: _scan(path, archive, name) for name in names}


@dataclass(frozen=True)
class _NotText:
    """A cell with no unambiguous text, such as a date. Error messages quote its description."""

    description: str

    def __repr__(self) -> str:
        return self.description


def _fill_merged(
    lines: Iterable[tuple[int, list]], ranges: list[str], header: int
) -> Iterator[tuple[int, list]]:
    """Copies each merged cell below the header to all its rows, in its first column."""
    range_boundaries = import_extra('openpyxl.utils', 'tables', 'Excel').range_boundaries
    starting: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in map(range_boundaries, ranges):
        if first > header:
            starting.setdefault(first, []).append((column - 1, last))
    held: dict[int, tuple[Any, int]] = {}  # by column: the value, and its last row
    for number, cells in lines:
        held = {column: entry for column, entry in held.items() if entry[1] >= number}
        # A row with no values of its own is only the lower part of the row above, and stays empty.
        has_own = any(cell != '' for column, cell in enumerate(cells) if column not in held)
        for column, (value, _) in held.items():
            cells += [''] * (column + 1 - len(cells))
            cells[column] = value if has_own else ''
        for column, last in starting.get(number, ()):
            held[column] = cells[column] if column < len(cells) else '', last
        yield number, cells


def _choose_sheet(
    path: Path, book: Any, name: str | None, key_columns: Collection[str]
) -> tuple[str, int]:
    """Returns the name of the sheet to read, and the number of rows above its header."""
    tops: dict[str, int] = {}
    for sheet in book.worksheets:
        for top, cells in enumerate(islice(_rows_of(sheet), HEADER_WITHIN)):
            if is_header([cell.value for cell in cells], key_columns):
                tops.setdefault(sheet.title, top)
    if not tops:
        raise UserError(f'{path}: {no_header(key_columns)}')
    if name not in tops and (name is not None or len(tops) > 1):
        raise UserError(f'{path}: set `split` to the sheet to read: {", ".join(tops)}')
    name = name or next(iter(tops))
    return name, tops[name]


def _rows_of(sheet: Any) -> Iterator[tuple]:
    sheet.reset_dimensions()  # some programs state too small a size, which would cut rows
    return sheet.rows


def _as_shown(cell: Any, formula: Any) -> str | _NotText:
    value = cell.value
    if value is None:
        is_pending = formula.data_type == 'f' and cell.data_type == 'n'
        return _NotText('a formula with no result; save the file in Excel') if is_pending else ''
    if cell.data_type == 'e':
        return _NotText(f'the error {value}')
    if cell.is_date:
        return _NotText(f'the date or time {value}; format it as text')
    if isinstance(value, str):
        return value.replace('_x000D_', '')  # how Excel stores the \r of a line break
    if isinstance(value, bool):
        return str(value).upper()
    if style := _PLAIN_NUMBER_FORMAT.fullmatch(cell.number_format):  # 007, 50% or 2.50
        digits, decimals, percent = len(style[1]), len(style[2] or ''), style[3]
        value *= 100 if percent else 1
        text = f'{value:0{digits + (decimals and decimals + 1)}.{decimals}f}'
        return (text if abs(float(text) - value) < 1e-9 else f'{value:.15g}') + percent
    return str(value) if isinstance(value, int) else f'{value:.15g}'


def _scan(path: Path, archive: ZipFile, name: str) -> list[str]:
    ranges, unfinished = [], b''
    open_text = 0  # the bytes so far of a cell's text, which may be many runs of rich text
    with archive.open(name) as part:
        while block := part.read(2**16):
            whole, bracket, rest = (unfinished + block).rpartition(b'<')
            unfinished = bracket + rest
            if edge := _LAST_EDGE_OF_TEXT.match(whole):
                open_text = 0 if edge[1] else 1 + len(whole) - edge.end()
            elif open_text:
                open_text += len(whole)
            if open_text + len(unfinished) > MAX_CELL_BYTES:
                raise UserError(
                    f'{path}: a cell in {name} is past the limit of '
                    f'{MAX_CELL_BYTES // 10**6} MB; shorten it'
                )
            ranges += _MERGED.findall(whole)
    return [cells.decode() for cells in ranges]

"""From dicts to CSV, xlsx, parquet or JSON Lines, without holding them all in memory."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from math import isfinite
from pathlib import Path
from typing import Any

from hopmm.errors import UserError, import_extra

_EXCEL_ROWS, _EXCEL_CHARACTERS, _EXCEL_DIGITS = 1_048_576, 32_767, 15
_NOT_IN_XML = re.compile('[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]')
_ROW_GROUP = 4096
_FORMULA = re.compile(r'\s*[=+@-]')
_NUMBER = re.compile(r'-?\d+(\.\d+)?([eE][+-]?\d+)?')
_PLAIN_INTEGER = re.compile(r'0|[1-9]\d{0,10}')  # which a spreadsheet saves unchanged
_WORD = re.compile(r'[^\W\d_]{3,}')
_VALUE_IN_VERSION_1 = re.compile(r'\d[\d.,:/%\seE-]*|(?i:true|false)')


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Callable[[], Iterable[Mapping[str, Any]]]
    """Returns a new iterator over the rows at each call. A row may lack some columns."""
    text_columns: Collection[str] = ()
    """The columns in which a spreadsheet must not turn `007` or `1-2` into a number or a date."""

    def cells(self) -> Iterator[list[Any]]:
        return ([row.get(name) for name in self.columns] for row in self.rows())


Writer = Callable[[Path, Table], None]


def writer_for(path: Path) -> Writer:
    """Chooses the writer by the file's extension, and fails early if its package is missing."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise UserError(f'{path}: name a file that ends in one of {", ".join(_WRITERS)}')
    if package := {'.xlsx': 'openpyxl', '.parquet': 'pyarrow'}.get(suffix):
        import_extra(package, 'tables', f'writing {path}')
    return _WRITERS[suffix]


def check_row_count(path: Path, rows: int) -> None:
    """Refuses more rows than Excel can hold. Call it before spending time on the rows."""
    if path.suffix.lower() == '.xlsx' and rows >= _EXCEL_ROWS:
        raise UserError(
            f"{path} would have {rows:,} rows, and Excel's limit is {_EXCEL_ROWS - 1:,}; "
            'write .csv or .parquet'
        )


def escape(text: str, keeps_spelling: bool = False) -> str:
    """Puts an apostrophe before a formula, such as `=A1`, so that a spreadsheet keeps it as text.

    With `keeps_spelling`, it also escapes numbers, dates and booleans.
    """
    is_formula = _FORMULA.match(text) and (keeps_spelling or not _NUMBER.fullmatch(text))
    is_changed = is_formula or (keeps_spelling and _may_be_a_value(text))
    return f"'{text}" if is_changed or unescape(text) != text else text


def unescape(text: str, is_version_1: bool = False) -> str:
    """Undoes `escape`. Version 1 escaped less, so its other apostrophes belong to the text."""
    bare = text.lstrip("'")
    if bare == text:
        return text
    is_value = _may_be_a_value(bare) and (not is_version_1 or _VALUE_IN_VERSION_1.fullmatch(bare))
    return text[1:] if is_value or _FORMULA.match(bare) else text


def _write_csv(path: Path, table: Table) -> None:
    # Without the byte order mark, Excel takes UTF-8 for the local code page.
    with path.open('w', newline='', encoding='utf-8-sig', errors='backslashreplace') as file:
        writer = csv.writer(file)
        are_texts = [name in table.text_columns for name in table.columns]
        for cells in chain([table.columns], table.cells()):
            pairs = zip(map(_as_cell, cells), are_texts, strict=True)
            writer.writerow(escape(x, is_text) if isinstance(x, str) else x for x, is_text in pairs)


def _write_json_lines(path: Path, table: Table) -> None:
    with path.open('w', encoding='utf-8', errors='backslashreplace') as file:
        for cells in table.cells():
            print(_as_json(dict(zip(table.columns, cells, strict=True))), file=file)


def _write_workbook(path: Path, table: Table) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    def as_excel(value: Any) -> Any:
        is_rounded = isinstance(value, int) and len(str(value)) > _EXCEL_DIGITS
        if not is_rounded and not isinstance(value, str):
            return value
        text = _NOT_IN_XML.sub(lambda c: f'_x{ord(c[0]):04X}_', str(value))
        # A workbook is unescaped when it is read, since it may have been saved from a CSV.
        cell = WriteOnlyCell(sheet, text if unescape(text) == text else escape(text))
        cell.data_type, cell.number_format = 's', '@'  # text, even after the user edits it
        return cell

    widths = _measure_for_excel(table)
    book = Workbook(write_only=True)
    sheet = book.create_sheet('table')
    for number, width in enumerate(widths, start=1):
        sheet.column_dimensions[get_column_letter(number)].width = min(width + 3, 50)
    sheet.freeze_panes = 'A2'
    number = 0
    for number, cells in enumerate(chain([table.columns], table.cells()), start=1):  # noqa: B007
        sheet.append([as_excel(_as_cell(cell)) for cell in cells])
    sheet.auto_filter.ref = f'A1:{get_column_letter(len(widths))}{number}'
    book.save(path)


def _measure_for_excel(table: Table) -> list[int]:
    """Returns each column's width, and refuses a cell that openpyxl would silently truncate."""
    widths = list(map(len, table.columns))
    for number, cells in enumerate(table.cells(), start=2):
        widths = list(map(max, widths, (len(str(_as_cell(cell))) for cell in cells)))
        if max(widths) > _EXCEL_CHARACTERS:
            raise UserError(
                f'"{table.columns[widths.index(max(widths))]}" in row {number} is past Excel\'s '
                f'limit of {_EXCEL_CHARACTERS:,} characters; shorten it, or write .csv or .parquet'
            )
    return widths


def _write_parquet(path: Path, table: Table) -> None:
    import pyarrow as arrow
    from pyarrow.parquet import ParquetWriter

    def row_groups() -> Iterator[dict[str, tuple]]:
        cells = table.cells()
        while rows := list(islice(cells, _ROW_GROUP)):
            yield dict(zip(table.columns, zip(*rows, strict=True), strict=True))

    schemas = {name: arrow.schema([(name, arrow.null())]) for name in table.columns}
    mixed = set[str]()  # columns of mixed types, which are written as text
    for group in row_groups():
        for name in group.keys() - mixed:
            try:
                found = [schemas[name], arrow.schema([(name, arrow.array(group[name]).type)])]
                schemas[name] = arrow.unify_schemas(found, promote_options='permissive')
                is_mixed = 'struct<>' in str(schemas[name].types)  # parquet has no empty dicts
            except (arrow.ArrowException, OverflowError):
                is_mixed = True
            if is_mixed:
                mixed.add(name)
                schemas[name] = arrow.schema([(name, arrow.string())])
    schema = arrow.unify_schemas(list(schemas.values()))
    with ParquetWriter(path, schema) as writer:
        for group in row_groups():
            for name in mixed:
                group[name] = tuple(None if x is None else str(_as_cell(x)) for x in group[name])
            writer.write_table(arrow.table(group, schema))


def _as_cell(value: Any) -> Any:
    """Converts a value for a spreadsheet: lists and dicts become JSON, and NaN an empty cell."""
    if isinstance(value, float) and not isfinite(value):
        return str(value) if value == value else None
    return _as_json(value) if isinstance(value, list | tuple | dict) else value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _may_be_a_value(text: str) -> bool:
    """Numbers and dates are spelt in many ways, all with a digit and at most one word."""
    if not re.search(r'\d', text):
        return text.strip().lower() in ('true', 'false')
    is_prose = len(_WORD.findall(text)) > 1 or re.search('[\'"?!]', text)
    return not is_prose and not _PLAIN_INTEGER.fullmatch(text)


_WRITERS: dict[str, Writer] = {
    '.csv': _write_csv,
    '.xlsx': _write_workbook,
    '.parquet': _write_parquet,
    '.jsonl': _write_json_lines,
}

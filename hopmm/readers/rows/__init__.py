"""Reads JSON, CSV, Excel and parquet files as dicts, without interpreting their columns."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from hopmm.errors import UserError
from hopmm.readers.rows.parquet import read_parquet
from hopmm.readers.rows.row import Row, column_name
from hopmm.readers.rows.text import read_delimited, read_json, read_text
from hopmm.readers.rows.workbook import read_workbook

__all__ = ['Row', 'column_name', 'is_spreadsheet', 'is_workbook', 'read_rows']

_WORKBOOKS = ('.xlsx', '.xlsm')
_DELIMITED = ('.csv', '.tsv', '.tab', '.txt')  # Excel saves TSV as .txt
_JSON = ('.json', '.jsonl', '.ndjson')


def read_rows(
    path: Path,
    sheet: str | None = None,
    encoding: str | None = None,
    notes: Counter[str] | None = None,
    key_columns: Collection[str] = (),
) -> Iterator[Row]:
    """Reads a file's rows, with the reader that its extension selects.

    A bad row is yielded with its `fault` set, and a bad file raises a `UserError`. `encoding` and
    `notes` go to `read_text`. A line that has any of `key_columns` counts as the header.
    """
    suffix = path.suffix.lower()
    try:
        path.open('rb').close()
    except OSError as error:
        raise UserError(
            f'{path}: {error.strerror}; check the path, and $HOPMM_DATA for the shipped configs'
        ) from error
    if suffix in _JSON:
        return read_json(path, read_text(path, encoding, notes))
    if suffix in _DELIMITED:
        return read_delimited(path, read_text(path, encoding, notes), key_columns)
    if suffix in _WORKBOOKS:
        return read_workbook(path, sheet, key_columns)
    if suffix == '.parquet':
        return read_parquet(path)
    raise UserError(f'{path}: save the table as .jsonl, .json, .csv, .tsv, .xlsx or .parquet')


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in _WORKBOOKS


def is_spreadsheet(path: Path) -> bool:
    """Whether the file's cells hold only text, so that a list must be written out as text."""
    return path.suffix.lower() in (*_WORKBOOKS, *_DELIMITED)

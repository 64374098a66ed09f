"""CSV and TSV."""

import csv
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hopmm.errors import UserError
from hopmm.readers.rows.grid import HEADER_WITHIN, Lines, is_header, no_header, under_header
from hopmm.readers.rows.row import Row
from hopmm.readers.rows.text import lines_of

_QUOTING = 'a cell that starts with a quote must end with one, and a quote inside is written twice'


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

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hopmm.errors import UserError, first_line
from hopmm.readers.rows.row import Row
from hopmm.utils.extras import import_extra


def read_parquet(path: Path) -> Iterator[Row]:
    with _opened(path) as file:
        # pandas stores its row index as a column.
        names = [n for n in file.schema_arrow.names if not n.startswith('__index_level_')]
        # Batches are small because a cell may hold a whole video, or a long text that parquet
        # stores only once but that is copied for every row.
        size = 16 if _binary_columns(file) else 128
        batches = file.iter_batches(size, columns=names, use_threads=False)
        rows = (cells for batch in batches for cells in batch.to_pylist())
        prefix = f'{path}, row '
        for number, cells in enumerate(rows, start=1):
            yield Row(f'{prefix}{number}', cells)


def binary_columns(path: Path) -> list[str]:
    """Returns the names of the columns that hold bytes at any depth."""
    with _opened(path) as file:
        return _binary_columns(file)


def _binary_columns(file: Any) -> list[str]:
    return [column.name for column in file.schema_arrow if 'binary' in str(column.type)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow = import_extra('pyarrow', 'tables', f'{path}: parquet')
    parquet = import_extra('pyarrow.parquet', 'tables', f'{path}: parquet')
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f'{path}: cannot be read as parquet: {first_line(error)}') from error

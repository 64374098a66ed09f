from collections.abc import Iterator
from pathlib import Path

from hopmm.errors import UserError, first_line
from hopmm.extras import import_extra
from hopmm.rows.row import Row


def read_parquet(path: Path) -> Iterator[Row]:
    arrow = import_extra('pyarrow', 'tables', f'{path}: parquet')
    parquet = import_extra('pyarrow.parquet', 'tables', f'{path}: parquet')
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            # pandas stores its row index as a column.
            names = [n for n in file.schema_arrow.names if not n.startswith('__index_level_')]
            batches = file.iter_batches(4096, columns=names, use_threads=False)
            rows = (cells for batch in batches for cells in batch.to_pylist())
            prefix = f'{path}, row '
            for number, cells in enumerate(rows, start=1):
                yield Row(f'{prefix}{number}', cells)
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f'{path}: cannot be read as parquet: {first_line(error)}') from error

"""A row of named cells, and how the lines of a CSV file or a sheet become such rows."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from hopmm.errors import UserError

HEADER_WITHIN = 50

_LANDMARKS = {'id', 'question', 'answer', 'answers', 'images', 'image', 'video', 'file'}
_LANDMARKS |= {'question_id', 'input.video', 'answer.1start'}  # LingoQA and BDD-X


class Row(NamedTuple):
    origin: str
    """Where the row is, for error messages, such as `table.csv, row 3`."""
    cells: dict[str, Any]
    fault: str | None = None
    """Why the row could not be read, if it could not."""


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """Normalises a header, so that ` Question ID ` becomes `question_id`."""
    return re.sub(r'[\s-]+', '_', header.strip().lower())


Lines = Iterator[tuple[str, list[Any]] | Row]
"""Each line's origin and cells, or a row with a fault."""


def is_header(cells: list[Any], key_columns: Collection[str] = ()) -> bool:
    """Whether a line is the header: it has two of the usual columns, or one of `key_columns`."""
    keys = _keys(cells)
    return len(_LANDMARKS.intersection(keys)) >= 2 or any(key in key_columns for key in keys)


def no_header(key_columns: Collection[str]) -> str:
    usual = 'question (in predictions, id) beside images, video or answer'
    return f'no column {" or ".join(key_columns) or usual} in the first {HEADER_WITHIN} rows'


def under_header(lines: Lines, is_trimmed: bool = False) -> Iterator[Row]:
    """Turns lines into rows, with the first line as the header.

    `is_trimmed` means that the format does not store empty cells at the end of a line.
    """
    header_origin, header, *_ = next(lines)
    names = ['' if str(cell).startswith('Unnamed: ') else str(cell).strip() for cell in header]
    keys = _keys([name for name in names if name])
    if len(set(keys)) < len(keys):
        raise UserError(f'{header_origin}: the column "{max(keys, key=keys.count)}" is there twice')
    first = next(index for index, name in enumerate(names) if name)  # skips pandas' index
    unnamed = [index for index, name in enumerate(names) if index > first and not name]
    corner, header_keys = names[first].lower(), _keys(list(header))
    # Padding the other columns would change `fields`, and so the digests used to resume runs.
    padded = [name for name in names if is_trimmed and column_name(name) in _LANDMARKS]
    for line in lines:
        if isinstance(line, Row):
            yield line
            continue
        origin, cells = line
        if not any(map(_is_filled, cells)):
            continue
        if (
            len(cells) > first
            and corner in str(cells[first]).lower()
            and _keys(cells) == header_keys
        ):
            continue  # concatenated exports repeat their header
        beyond = cells[len(names) :]
        if unnamed:
            beyond += [cells[index] for index in unnamed if index < len(cells)]
        if beyond and (stray := next(filter(_is_filled, beyond), None)):
            fault = (
                f'{stray!r:.40} is in no named column; put text that holds the separator in '
                'quotes, or name the column'
            )
            yield Row(origin, {}, fault)
        else:
            named = dict(zip(names, cells, strict=False))
            named.pop('', None)
            for name in padded:
                named.setdefault(name, '')
            yield Row(origin, named)


def _keys(cells: list[Any]) -> list[str]:
    return [column_name(str(cell)) for cell in cells]


def _is_filled(cell: Any) -> bool:
    return bool(str(cell).strip())

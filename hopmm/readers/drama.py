"""DRAMA's integrated_output_v2.json, beside `combined/`."""

from collections.abc import Iterator
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.readers.record import Entries, Record, RowFile
from hopmm.readers.rows import Row
from hopmm.readers.values import as_text, is_blank

QUESTION = 'Describe the most important risk to the ego car, and how the car should react.'
"""The question that hopmm asks, because the data set holds only captions."""

_OWN_KEYS = ('s3_fileUrl', 's3_instructionReference', 'Caption')
_PERCENTS = {None: (0, 100), 'train': (0, 70), 'val': (70, 85), 'test': (85, 100)}


def read_drama(file: RowFile) -> Entries:
    if file.split not in _PERCENTS:
        raise UserError(f"{file.path}: split must be 'train', 'val' or 'test'")

    def to_record(row: Row, position: int) -> Iterator[Record]:
        if _is_absent(row.cells.get('Caption')):
            file.notes['rows without a caption, left out'] += 1
            return
        frame = _inside_combined(row.cells, 's3_fileUrl')
        if _is_absent(row.cells.get('s3_instructionReference')):
            file.notes['rows without a clip, given their key frame'] += 1
            shown = frame
        else:
            shown = _inside_combined(row.cells, 's3_instructionReference')
        others = {key: value for key, value in row.cells.items() if key not in _OWN_KEYS}
        yield Record(
            id=frame,
            origin=row.origin,
            footage=Footage.of([file.resolve(f'combined/{shown}')]),
            question=QUESTION,
            references=[as_text(row.cells['Caption'], 'Caption')],
            clip=frame.rpartition('/')[0],
            drive=frame.partition('/')[0],
            fields={'benchmark': 'drama', **others},
        )

    # No official split is known. Public loaders cut the captioned rows in the file's order.
    entries = list(file.convert(to_record))
    first, last = (len(entries) * percent // 100 for percent in _PERCENTS[file.split])
    return iter(entries[first:last])


def _is_absent(value: Any) -> bool:
    return is_blank(value) or str(value).strip() == 'N/A'


def _inside_combined(cells: dict[str, Any], key: str) -> str:
    _, found, path = as_text(cells.get(key), key).partition('combined/')
    if not found:
        raise UserError(f'"{key}" does not lead into combined/')
    return path

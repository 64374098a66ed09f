"""hopmm's own table."""

import re
from functools import lru_cache
from typing import Any

from hopmm.errors import UserError
from hopmm.findings.cells import QUOTED
from hopmm.media import Footage
from hopmm.readers.record import Record
from hopmm.readers.source import Entries, Source
from hopmm.readers.values import (
    as_history,
    as_label,
    as_list,
    as_seconds,
    as_text,
    is_blank,
    refuse_lookalikes,
    spelt_list,
)
from hopmm.rows import Row, column_name, is_spreadsheet

_VIDEO_AND_TIMING = {'video', 'start', 'end', 'times', 'cameras'}
_COLUMNS = {'id', 'images', 'question', 'answer', 'history', 'follows', 'clip', 'drive', 'tag'}
_COLUMNS |= _VIDEO_AND_TIMING
_NAMES = {name: name for name in _COLUMNS}
_NAMES |= {'image': 'images', 'answers': 'answer', 'questions': 'question'}
# After a suffix only, since a name may hold any of these separators.
_BETWEEN_IMAGES = re.compile(r'(?i)(\.(?:jpe?g|png|webp|bmp|tiff?))(?:\s*[;|,\n]\s*|\s+)')


def read_table(source: Source) -> Entries:
    spreadsheet = is_spreadsheet(source.path)
    previous: Record | None = None
    names_frames = False

    @lru_cache(maxsize=2**15)  # many questions share a clip
    def locate(files: tuple[str, ...], *details: Any) -> Footage:
        return Footage.of([source.resolve(as_text(file, 'images')) for file in files], *details)

    def to_record(row: Row, position: int) -> list[Record]:
        nonlocal previous, names_frames
        earlier, previous = previous, None
        cells, fields = _sort_cells(row.cells)
        names_frames |= 'images' in cells or 'video' in cells
        if spreadsheet:
            _unpack_lists(cells)
        footage = locate(*_footage_arguments(cells))
        if fields:
            refuse_lookalikes(fields, footage)
        if not footage.files and is_blank(cells.get('images')):
            source.notes['rows with nothing under "images", read as text only'] += 1
        record = Record(
            id=as_label(cells.get('id'), 'id') or str(position),
            origin=row.origin,
            footage=footage,
            question=as_text(cells.get('question'), 'question'),
            references=[as_text(answer, 'answer') for answer in as_list(cells.get('answer'))],
            history=as_history(cells['history']) if 'history' in cells else [],
            clip=as_label(cells.get('clip'), 'clip'),
            drive=as_label(cells.get('drive'), 'drive'),
            tag=as_label(cells.get('tag'), 'tag'),
            fields=fields,
        )
        if follows := as_label(cells.get('follows'), 'follows'):
            if earlier is None or earlier.id != follows or record.history:
                raise UserError(
                    f'"follows" is {follows!r}; it must be the id of a good row directly above, '
                    'and it takes the place of "history"'
                )
            record = record.after(earlier)
        previous = record
        return [record]

    yield from source.convert(to_record)
    source.lacks_frames = previous is not None and not names_frames


def is_own_column(header: str) -> bool:
    return column_name(header) in _NAMES


def _sort_cells(row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The known columns under their own names, and the others as they are."""
    if row.keys() <= _COLUMNS:
        return row, {}
    cells: dict[str, Any] = {}
    fields = {}
    for key, value in row.items():
        name = _NAMES.get(column_name(key))
        if name is None:
            fields[key] = value
        elif name not in cells or is_blank(cells[name]):
            cells[name] = value
        elif not is_blank(value):
            raise UserError(f'"{name}" is given twice')
    return cells, fields


def _unpack_lists(cells: dict[str, Any]) -> None:
    if isinstance(cells.get('images'), str) and cells['images'].strip():
        cells['images'] = _split_paths(cells['images'])
    for name in cells.keys() & ('times', 'cameras', 'history'):
        if (spelt := spelt_list(cells[name])) is not None:
            cells[name] = spelt
        elif name != 'history' and isinstance(cells[name], str) and cells[name].strip():
            cells[name] = re.split(r'[;|\n]', cells[name])
    # Of text only: [120, 40] is one answer, a point.
    if (spelt := spelt_list(cells.get('answer'))) and all(isinstance(x, str) for x in spelt):
        cells['answer'] = spelt


@lru_cache(maxsize=2**10)
def _split_paths(cell: str) -> list[str]:
    if cell.lstrip().startswith('['):
        # Not parsed as code: Windows' backslashes are rarely doubled, and numpy writes no commas.
        names = QUOTED.findall(cell)
        if names or not cell.strip('[] '):
            return [(double or single).replace('\\\\', '\\') for double, single in names]
    return [name for name in _BETWEEN_IMAGES.sub('\\1\n', cell).split('\n') if name.strip()]


def _footage_arguments(cells: dict[str, Any]) -> tuple:
    """Those of `Footage.of`, hashable."""
    images, video = as_list(cells.get('images')), as_list(cells.get('video'))
    files = (*images, *video)
    for file in files:
        if not isinstance(file, str):
            raise UserError(f'"images" and "video" take paths, not {file!r:.70}')
    if _VIDEO_AND_TIMING.isdisjoint(cells):
        return (files,)
    start, end = (as_seconds(cells.get(name), name) for name in ('start', 'end'))
    times = tuple(as_seconds(time, 'times') for time in as_list(cells.get('times')))
    cameras = tuple(as_text(camera, 'cameras') for camera in as_list(cells.get('cameras')))
    return files, start, end, times, cameras, bool(video)

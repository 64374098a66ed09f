"""Reads hopmm's own table, and writes the records of any format as one."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import tee
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.media.footage import is_video
from hopmm.readers.chat_keys import check_table_row, is_given
from hopmm.readers.drivelm import EMPTY_QUESTION, keep_empty_question
from hopmm.readers.findings.cells import file_cells_in
from hopmm.readers.labels import FILE, FRAME_COLUMNS, as_written, is_labels, with_file_as_frames
from hopmm.readers.record import Entries, Record, RowFile
from hopmm.readers.rows import Row, column_name, is_spreadsheet
from hopmm.readers.stretches import read_stretch
from hopmm.readers.values import (
    as_cameras,
    as_history,
    as_label,
    as_list,
    as_text,
    as_times,
    is_blank,
    refuse_lookalikes,
    spelt_answers,
    spelt_list,
    split_paths,
)
from hopmm.utils.files import atomic_path, check_output

_VIDEO_AND_TIMING = {'video', 'start', 'end', 'times', 'cameras'}
_COLUMNS = {'id', 'images', 'question', 'answer', 'history', 'follows', 'clip', 'drive', 'tag'}
_COLUMNS |= _VIDEO_AND_TIMING
OWN_COLUMNS = {name: name for name in _COLUMNS}
OWN_COLUMNS |= {'image': 'images', 'answers': 'answer', 'questions': 'question'}


def read_table(file: RowFile) -> Entries:
    spreadsheet = is_spreadsheet(file.path)
    previous: Record | None = None
    names_frames = False
    refuses_blanks = spreadsheet and file.uses_answers and _has_any_frames(file)

    @lru_cache(maxsize=2**15)  # many questions share a clip
    def locate(files: tuple[str, ...], *details: Any) -> Footage:
        return Footage.of([file.resolve(as_text(path, 'images')) for path in files], *details)

    def to_record(row: Row, position: int) -> list[Record]:
        nonlocal previous, names_frames
        earlier, previous = previous, None
        cells, fields = _sort_cells(_with_frames(row.cells, file, spreadsheet))
        names_frames |= 'images' in cells or 'video' in cells
        if spreadsheet:
            _unpack_lists(cells)
        footage = locate(*_footage_arguments(cells, fields))
        if fields:
            refuse_lookalikes(fields, footage)
            check_table_row(fields, cells.get('question'), cells.get('answer'), file.notes)
        is_unasked = fields.get(EMPTY_QUESTION) is True and is_blank(cells.get('question'))
        may_lack_question = is_unasked or not file.needs_questions
        if not footage.files and '[]' not in _frame_cells(row):
            if refuses_blanks:
                raise UserError(
                    'it names no image or video, and other rows do; repeat the name in each row, '
                    'or write [] for a text-only question'
                )
            file.notes['rows with nothing under "images", read as text only'] += 1
        record = Record(
            id=as_label(cells.get('id'), 'id') or str(position),
            origin=row.origin,
            footage=footage,
            question=(as_label if may_lack_question else as_text)(cells.get('question'), 'question')
            or '',
            references=[as_text(answer, 'answer') for answer in as_list(cells.get('answer'))],
            history=as_history(cells['history']) if 'history' in cells else [],
            clip=as_label(cells.get('clip'), 'clip'),
            drive=as_label(cells.get('drive'), 'drive'),
            tag=as_label(cells.get('tag'), 'tag'),
            fields=fields,
        )
        if is_unasked:
            record = keep_empty_question(file, record)
        if follows := as_label(cells.get('follows'), 'follows'):
            if earlier is None or earlier.id != follows or record.history:
                raise UserError(
                    f'"follows" is {follows!r}; it must be the id of a good row directly above, '
                    'and it takes the place of "history"'
                )
            record = record.after(earlier)
        previous = record
        return [record]

    yield from file.convert(to_record)
    file.lacks_frames = previous is not None and not names_frames


def check_table_path(out: Path, inputs: Sequence[str | os.PathLike]) -> None:
    if out.suffix.lower() != '.jsonl':
        raise UserError(f'{out}: the table is written as JSON Lines; end its name in .jsonl')
    check_output(out, inputs)


def write_table(path: Path, records: Iterable[Record]) -> int:
    """Writes JSON Lines that read back as the same records, and returns their number."""
    count = 0
    with (
        atomic_path(path) as draft,
        draft.open('w', encoding='utf-8', errors='backslashreplace') as file,
    ):
        folder = os.path.realpath(path.parent)
        for record in records:
            print(json.dumps(to_row(record, folder), ensure_ascii=False, default=str), file=file)
            count += 1
    return count


def to_row(record: Record, folder: str | None) -> dict[str, Any]:
    """Converts a record to a row, with its paths as `relative_path` gives them."""
    footage, references = record.footage, record.references
    files = [relative_path(file, folder) for file in footage.files]
    optional = {
        'answer': references[0] if len(references) == 1 else references or None,
        'start': footage.start,
        'end': footage.end,
        'times': footage.times or None,
        'cameras': footage.cameras or None,
        'history': None if record.follows else record.history or None,
        'follows': record.follows,
        'clip': record.clip,
        'drive': record.drive,
        'tag': record.tag,
    }
    return {
        'id': record.id,
        **({'images': files} if footage.video is None else {'video': files[0]}),
        'question': record.question,
        **{key: value for key, value in optional.items() if value is not None},
        **{
            f'source_{key}' if column_name(key) in OWN_COLUMNS else key: _moved(value, folder)
            for key, value in record.fields.items()
        },
    }


def relative_path(file: str, folder: str | None) -> str:
    """Returns a path from `folder`, which must have no symlinks. With None, it is absolute."""
    # Symlinks are resolved first, because `..` from a linked folder leads to the target's parent.
    parent, name = os.path.split(file)
    real = os.path.realpath(parent)
    return Path(real if folder is None else os.path.relpath(real, folder), name).as_posix()


def _has_any_frames(file: RowFile) -> bool:
    """Looks ahead for a row that names frames, without consuming the rows."""
    file.rows, ahead = tee(file.rows)
    return any(is_given(cell) for row in ahead for cell in _frame_cells(row))


def _frame_cells(row: Row) -> list[str]:
    names = (*FRAME_COLUMNS, FILE)
    return [str(cell).strip() for key, cell in row.cells.items() if column_name(key) in names]


def _sort_cells(row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a row into the known columns, under their standard names, and the other fields."""
    if row.keys() <= _COLUMNS:
        return row, {}
    cells: dict[str, Any] = {}
    fields = {}
    for key, value in row.items():
        name = OWN_COLUMNS.get(column_name(key))
        if name is None:
            fields[key] = value
        elif name not in cells or is_blank(cells[name]):
            cells[name] = value
        elif not is_blank(value):
            raise UserError(f'"{name}" is given twice')
    return cells, fields


def _with_frames(row: dict[str, Any], file: RowFile, spreadsheet: bool) -> dict[str, Any]:
    """Returns the row, with its `file` moved to `images` or `video` if that names the frames."""
    if row.keys() <= _COLUMNS:
        return row
    is_wanted = not file.is_for_scoring or is_labels(row) or not is_blank(row.get('end'))
    if is_wanted and (framed := with_file_as_frames(row, not file.needs_questions, spreadsheet)):
        return framed
    return as_written(row, spreadsheet) if is_labels(row) else row


def _unpack_lists(cells: dict[str, Any]) -> None:
    if isinstance(cells.get('images'), str) and cells['images'].strip():
        cells['images'] = split_paths(cells['images'])
    if spelt_list(cells.get('video')) == []:
        cells['video'] = []
    for name in cells.keys() & ('times', 'cameras', 'history'):
        if (spelt := spelt_list(cells[name])) is not None:
            cells[name] = spelt
        elif name != 'history' and isinstance(cells[name], str) and cells[name].strip():
            cells[name] = re.split(r'[;|\n]', cells[name])
    if 'answer' in cells:
        cells['answer'] = spelt_answers(cells['answer'])


def _path_of(file: Any) -> Any:
    """Hugging Face's datasets write a file that they did not embed as `{bytes: null, path}`."""
    if isinstance(file, dict) and file.keys() <= {'bytes', 'path'} and not file.get('bytes'):
        return file.get('path', file)
    return file


def _footage_arguments(cells: dict[str, Any], fields: dict[str, Any]) -> tuple:
    """Returns the arguments of `Footage.of` as a hashable tuple."""
    images, video = as_list(cells.get('images')), as_list(cells.get('video'))
    files = tuple(map(_path_of, (*images, *video)))
    for file in files:
        if not isinstance(file, str):
            raise UserError(f'"images" and "video" take paths, not {file!r:.70}')
    has_video = bool(video) or any(map(is_video, files))
    if not has_video and _VIDEO_AND_TIMING.isdisjoint(cells):
        return (files,)
    bounds = {name: cells.get(name) for name in ('start', 'end')}
    start, end = read_stretch(bounds, fields if has_video else {})
    times, cameras = as_times(cells.get('times')), as_cameras(cells.get('cameras'))
    return files, start, end, times, cameras, bool(video)


def _moved(value: Any, folder: str | None) -> Any:
    """Rewrites the paths of findings files so that they are relative to the new table's folder."""
    paths = [path for cell in file_cells_in(value) for path in cell.paths]
    is_list = isinstance(value, list)
    if not paths or (is_list and len(paths) < len(value)):
        return value
    names = [relative_path(path, folder) + '/' * path.endswith('/') for path in paths]
    if classes := getattr(value, 'names_file', None):
        return '; '.join([*names, relative_path(str(classes), folder)])
    return names if is_list or len(names) > 1 else names[0]

"""LingoQA's parquet files or spreadsheets made of them, beside `images/` or `images.zip`."""

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.readers.record import Entries, Problem, Record, RowFile
from hopmm.readers.rows import Row, column_name, is_spreadsheet
from hopmm.readers.values import as_list, as_text, spelt_answers, split_paths

_COLUMNS = ('question_id', 'segment_id', 'images', 'question', 'answer')


def lingoqa_id(question_id: str, segment_id: str) -> str:
    return f'{question_id}_{segment_id}'


def implied_times(fields: Mapping[str, Any], frames: int) -> list[float]:
    """Returns the times of a LingoQA row's frames, which its files leave out: one a second."""
    return list(range(frames)) if fields.get('benchmark') == 'lingoqa' else []


def read_lingoqa(file: RowFile) -> Entries:
    images, spreadsheet = _image_folder(file.media_root), is_spreadsheet(file.path)

    @lru_cache(maxsize=2**15)
    def locate(paths: tuple[str, ...]) -> Footage:
        inner = (as_text(path, 'images').removeprefix('images/') for path in paths)
        return Footage.of([f'{images}/{path}' for path in inner])

    def to_record(row: Row, position: int) -> list[Record]:
        fields = from_spreadsheet(row.cells) if spreadsheet else row.cells  # read keys are popped
        question_id = fields['question_id'] = as_text(fields.get('question_id'), 'question_id')
        segment_id = as_text(fields.pop('segment_id', None), 'segment_id')
        if not (paths := fields.pop('images', None)) or not isinstance(paths, list):
            raise UserError('"images" must list the frames')
        question = as_text(fields.pop('question', None), 'question')
        references = [as_text(text, 'answer') for text in as_list(fields.pop('answer', None))]
        fields['benchmark'] = 'lingoqa'
        name, footage = lingoqa_id(question_id, segment_id), locate(tuple(map(str, paths)))
        return [
            Record(name, row.origin, footage, question, references, clip=segment_id, fields=fields)
        ]

    entries = file.convert(to_record)
    is_training = 'train' in file.path.stem.lower()
    return _number_repeats(file, entries) if is_training else _merge_references(file, entries)


def from_spreadsheet(row: dict[str, Any]) -> dict[str, Any]:
    """Converts a spreadsheet's row to the form that it has in the parquet file."""
    cells = {column_name(k) if column_name(k) in _COLUMNS else k: v for k, v in row.items()}
    if isinstance(cells.get('images'), str):
        cells['images'] = [path.replace('\\', '/') for path in split_paths(cells['images'])]
    return {**cells, 'answer': spelt_answers(cells.get('answer'))}


def _merge_references(file: RowFile, entries: Entries) -> Entries:
    """Merges the rows of each question, because the evaluation set has a row per reference."""
    merged: dict[str, Record] = {}
    for entry in entries:
        if isinstance(entry, Problem):
            yield entry
        elif (first := merged.setdefault(entry.id, entry)) is entry:
            continue
        elif (first.question, first.footage) == (entry.question, entry.footage):
            file.notes['rows joined to an earlier one as a further reference'] += 1
            merged[entry.id] = first._replace(references=[*first.references, *entry.references])
        else:
            yield Problem(entry.origin, f'its ids are those of another question, at {first.origin}')
    yield from merged.values()


def _number_repeats(file: RowFile, entries: Entries) -> Entries:
    """Makes repeated ids unique. Training uses only the first reference, so rows are not merged."""
    seen: set[int] = set()
    for position, entry in enumerate(entries):
        if isinstance(entry, Record):
            if hash(entry.id) in seen:
                file.notes['repeated ids, numbered by their row'] += 1
                entry = entry._replace(id=f'{entry.id}#{position + 1}')
            seen.add(hash(entry.id))
        yield entry


def _image_folder(root: str) -> str:
    """Finds the `images` folder or `images.zip` in any case, as some copies capitalise it."""
    names = {name.lower(): name for name in os.listdir(root)}
    if 'images' not in names and 'images.zip' in names:
        return os.path.join(root, names['images.zip'], 'images')
    return os.path.join(root, names.get('images', 'images'))

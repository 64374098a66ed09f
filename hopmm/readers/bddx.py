"""BDD-X, as its annotation CSV or as DriveGPT4-style conversations."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.media.footage import is_video
from hopmm.readers.conversations import RowNames, to_turns
from hopmm.readers.record import Entries, Problem, Record, RowFile
from hopmm.readers.rows import Row, column_name, is_spreadsheet
from hopmm.readers.rows.text import read_text
from hopmm.readers.values import as_seconds, as_text, is_blank

QUESTIONS = {
    'action': 'What is the ego car doing?',
    'justification': 'Why is the ego car doing this?',
}
"""The questions that hopmm asks, because the CSV holds only answers."""

_SLOTS = range(1, 16)
_SLOT_PARTS = ('start', 'end', *QUESTIONS)
_DRIVEGPT4_FRAMES = (0, 3, 7, 11, 15, 19, 23, 27)
_VIDEO_NAME = re.compile(r'[0-9a-f]{8}-[0-9a-f]{8}')


def difficulty(action: str, justification: str) -> str:
    """Applies DriveGPT4's rule, a case-sensitive substring match, so "return" counts as Hard."""
    text = f'{action}\n{justification}'
    if 'turn' in text:
        return 'Hard'
    return 'Medium' if any(word in text for word in ('lane', 'change', 'accelerate')) else 'Easy'


def read_bddx(file: RowFile) -> Entries:
    return (_read_csv if is_spreadsheet(file.path) else _read_conversations)(file)


def _read_csv(file: RowFile) -> Entries:
    """Reads the CSV. Each annotated segment gives two turns: the action and its justification."""
    listed = None if file.split is None else _read_list(file.path.parent, file.split)
    videos = _index_videos(file.media_root)
    annotations: Counter[str] = Counter()

    def to_records(row: Row, position: int) -> Iterator[Record | Problem]:
        cells = {column_name(key): value for key, value in row.cells.items()}
        name = PurePosixPath(as_text(cells.get('input.video'), 'Input.Video')).stem
        if listed is not None and name not in listed:
            return
        annotations[name] += 1  # a thousand videos were described twice
        video = videos.get(name) or file.resolve(f'videos/{name}.mov')
        for slot in _SLOTS:
            parts = {part: cells.get(f'answer.{slot}{part}') for part in _SLOT_PARTS}
            if all(map(is_blank, parts.values())):
                continue
            origin = f'{row.origin}, slot {slot}'
            try:
                texts = {part: as_text(v, f'Answer.{slot}{part}') for part, v in parts.items()}
                start, end = (as_seconds(texts[part], part) for part in ('start', 'end'))
                footage = Footage.of([video], start, end)
            except UserError as error:
                yield Problem(origin, str(error))
                continue
            clip = f'{name}_{annotations[name]}_{slot}'
            turns = [
                Record(f'{clip}:{n}', origin, footage, question, [texts[part]], clip=clip)
                for n, (part, question) in enumerate(QUESTIONS.items(), start=1)
            ]
            action, justification = _label(turns, name)
            yield from (action, justification.after(action))

    return file.convert(to_records)


def _read_conversations(file: RowFile) -> Entries:
    """Reads conversations whose turns are the action, its justification and any control signals."""
    names = RowNames(file)

    def to_records(row: Row, position: int) -> Iterator[Record]:
        name, video = names.of(row, position), row.cells.get('video')
        drive = PurePosixPath(video).stem.partition('_')[0] if isinstance(video, str) else None
        if not video and (row.cells.get('idx_list') or not row.cells.get('image')):
            frames = _selected_frames(row.cells)
            drive = match[0] if (match := _VIDEO_NAME.search(frames[0])) else None
            row = row._replace(cells={**row.cells, 'image': None, 'video': [frames]})
        turns = [turn._replace(clip=name) for turn in to_turns(file, row, name)]
        if len(turns) < 2:
            raise UserError('a BDD-X conversation has an action and a justification')
        if any(len(turn.history) != number for number, turn in enumerate(turns)):
            raise UserError("BDD-X's turns go by position, so none can be history only")
        return _label(turns, drive)

    return file.convert(to_records)


def _selected_frames(cells: dict[str, Any]) -> list[str]:
    """Returns the frames' paths. DriveGPT4's `image` is not a file but the stem of their names."""
    image, numbers = cells.get('image'), cells.get('idx_list') or list(_DRIVEGPT4_FRAMES)
    stem = PurePosixPath(as_text(image, 'image')).stem if image else as_text(cells.get('id'), 'id')
    if not isinstance(numbers, list):
        raise UserError(f'"idx_list" must list the frames\' numbers, not {numbers!r:.60}')
    return [f'BDD_X_imgs_select/{stem}_{as_text(number, "idx_list")}.png' for number in numbers]


def _label(turns: list[Record], drive: str | None) -> Iterator[Record]:
    answers = [turn.references[0] for turn in turns[:2] if turn.references]
    tag = difficulty(*answers) if len(answers) == 2 else None
    kinds = [*QUESTIONS, *['control'] * len(turns)]
    for turn, kind in zip(turns, kinds, strict=False):
        fields = {**turn.fields, 'benchmark': 'bddx', 'turn': kind}
        yield turn._replace(drive=drive, tag=tag, fields=fields)


def _read_list(folder: Path, split: str) -> set[str]:
    path = folder / f'{split}.txt'
    if not path.is_file():
        raise UserError(f"{path}: no such list; BDD-X's train.txt, val.txt and test.txt go there")
    # A line is NUMBER_NAME, and its number is not always the CSV's row.
    return {line.rpartition('_')[2] for line in read_text(path).split()}


def _index_videos(root: str) -> dict[str, str]:
    """Maps each video's name to its path, because downloads differ in folders and extensions."""
    return {
        os.path.splitext(name)[0]: os.path.join(folder, name)
        for folder, _, names in sorted(os.walk(root, followlinks=True))
        for name in sorted(names)
        if is_video(name)
    }

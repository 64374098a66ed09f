"""Gathers what the review page shows and saves. `visualization/review.js` runs the page."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tqdm import tqdm

from hopmm.errors import UserError
from hopmm.labelling.corrections import Label, Labels
from hopmm.labelling.events import Event
from hopmm.labelling.queue import review_queue
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.media.video import open_video
from hopmm.readers import Record
from hopmm.readers.digests import digest_of
from hopmm.readers.labels import CHECKED
from hopmm.readers.rows import column_name
from hopmm.readers.table import relative_path, to_row
from hopmm.visualization.pages import write_page
from hopmm.visualization.pictures import base64_jpeg, label_of

_STILLS = VideoSampling(4)
_STILL_SIZE, _IMAGE_SIZE = (480, 360), (800, 600)  # the page embeds them all
_THREADS = 4


def write_review(path: Path, labels: Labels, events: Sequence[Event]) -> None:
    """Writes the page. A window refers to its clip by position, as questions share clips."""
    folder, table = os.path.realpath(path.parent), Path(labels.path)
    queue, checked = review_queue(labels.rows), [row for row in labels.rows if row.is_checked]
    wanted = {row.id for row in (*queue, *checked)}
    lines = {record.id: _line(record) for record in labels.records() if record.id in wanted}
    clips = {footage: n for n, footage in enumerate(dict.fromkeys(row.footage for row in queue))}
    with ThreadPoolExecutor(_THREADS) as threads:
        shown = threads.map(lambda footage: _clip(footage, folder), clips)
        stills = list(tqdm(shown, 'Report', len(clips), leave=False, unit='window', delay=2))
    review = {
        'table': os.path.realpath(table),
        'download': f'{table.stem}-checked.jsonl',
        'windows': [
            {**_answer_of(row, lines), 'clip': clips[row.footage], **_guess_of(row)}
            for row in queue
        ],
        'checked': [_answer_of(row, lines) for row in checked],
        'known': sorted({part for row in labels.rows for part in _about(row)}),
        'clips': stills,
        'videos': _timelines(labels.rows, events, folder),
    }
    write_page(
        path,
        'review.html',
        table=table.name,
        labelled_by=labels.labelled_by,
        review=review,
        left_out=len(labels.rows) - len(checked) - len(queue),
    )


def _line(record: Record) -> str:
    """Returns a saved row without its answer and tick. Its paths hold wherever it is saved."""
    row = to_row(record, folder=None)
    kept = {key: value for key, value in row.items() if column_name(key) not in ('answer', CHECKED)}
    return json.dumps(kept, ensure_ascii=False, default=str)


def _answer_of(row: Label, lines: dict[str, str]) -> dict[str, Any]:
    return {'id': row.id, 'question': row.question, 'answer': row.answer, 'line': lines[row.id]}


def _guess_of(row: Label) -> dict[str, Any]:
    return {'choices': row.choices, 'confidence': row.confidence, 'about': _about(row)}


def _about(row: Label) -> list[str]:
    """Hashes the footage and the question. A stored answer holds while the table has both."""
    footage = row.footage_digest or list(map(os.path.basename, row.footage.files))
    return [digest_of(footage, 8), digest_of([row.question, sorted(row.choices)], 8)]


def _clip(footage: Footage, folder: str) -> dict[str, Any]:
    names = [relative_path(file, folder) for file in footage.files]
    clip: dict[str, Any] = {'name': ', '.join(names), 'start': footage.start, 'end': footage.end}
    try:
        frames = read_footage(footage, _STILLS)
        if footage.video:
            with open_video(footage) as player:
                clip |= {'url': _url(names[0]), 'length': player.timeline.length}
    except UserError as error:  # the footage may be on another machine
        return {**clip, 'stills': [], 'fault': str(error)}
    size = _STILL_SIZE if len(frames) > 1 else _IMAGE_SIZE
    return {**clip, 'stills': [(base64_jpeg(frame, size), label_of(frame)) for frame in frames]}


def _timelines(rows: Sequence[Label], events: Sequence[Event], folder: str) -> list[dict[str, Any]]:
    ends: dict[str, float] = defaultdict(float)
    for footage in (row.footage for row in rows):
        if footage.video:
            ends[footage.video] = max(ends[footage.video], footage.end or 0)
    lanes: dict[str, dict[tuple, list]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        lanes[event.file][event.question, event.answer].append((event.start, event.end, event.peak))
    names = {video: relative_path(video, folder) for video in ends}
    return [
        {'name': name, 'url': _url(name), 'end': ends[video], 'lanes': sorted(lanes[video].items())}
        for video, name in names.items()
    ]


def _url(name: str) -> str:
    return f'./{quote(os.fsencode(name))}'

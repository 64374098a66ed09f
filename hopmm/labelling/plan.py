"""What is left to answer, as tasks for the processes and their workers."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from tqdm import tqdm

from hopmm.errors import UserError
from hopmm.labelling.journal import FIRST_VERSION_UNTIL, Journal, Query
from hopmm.labelling.recordings import Inputs, Recording
from hopmm.labelling.windows import Windows
from hopmm.media import Footage
from hopmm.media.archives import file_version
from hopmm.media.video import video_length
from hopmm.models.token_source import columns_read_by
from hopmm.readers import Problem, Record
from hopmm.readers.versions import (
    changed_since,
    digest_of,
    files_digest,
    first_row_digest,
    stamp_of,
)
from hopmm.structures.context import select_columns

_IMAGE_CLIPS_A_TASK = 32


class Pending(NamedTuple):
    """A recording that lacks some answers."""

    recording: Recording
    seconds: float
    """The length of the video."""
    queries: Sequence[Query]
    total: int
    """The number of windows in the recording."""

    @property
    def done(self) -> int:
        """The number of windows in which every query is answered."""
        return min(query.answered for query in self.queries)

    def windows(self, cutting: Windows) -> list[tuple[int, Footage]]:
        """Returns the windows that still lack an answer, each with its index."""
        return list(enumerate(_windows_of(self.recording, self.seconds, cutting)))[self.done :]


Task = Sequence[Pending]
"""All the work on one video, or on a few images. Tasks do not depend on the world size."""


def plan_tasks(
    inputs: Inputs, journal: Journal, cutting: Windows, model: Any, max_new_tokens: int
) -> tuple[list[Task], list[Problem]]:
    """Registers the recordings and plans the remaining work. Only new videos are opened."""
    pairs = list(zip(inputs.recordings, _enter(inputs, journal, model), strict=True))
    lengths = _measure([each.record.footage.video for each, seconds in pairs if seconds is None])
    pending, problems = [], []
    for recording, seconds in pairs:
        found = seconds or lengths.get(recording.record.footage.video, 0.0)
        try:
            if isinstance(found, UserError):
                raise found
            count = len(_windows_of(recording, found, cutting))
        except UserError as error:
            problems.append(Problem(recording.record.origin, str(error)))
            continue
        journal.set_length(recording.name, found)
        for question in recording.questions:
            journal.ask(recording.name, question, max_new_tokens)
        queries = journal.listed_queries(recording.name)  # a changed file redoes earlier questions
        if any(query.answered < count for query in queries):
            pending.append(Pending(recording, found, queries, count))
    return list(_as_tasks(pending)), problems


def size_of(tasks: Sequence[Task]) -> int:
    return sum(pending.total - pending.done for task in tasks for pending in task)


def count_answers(tasks: Sequence[Task]) -> int:
    """Counts the answers that these tasks will produce."""
    return sum(each.total - q.answered for task in tasks for each in task for q in each.queries)


def divide(tasks: Sequence[Task], parts: int) -> list[list[Task]]:
    """Balances the tasks over `parts`: longest first, each to the part with the least work."""
    shares: list[list[Task]] = [[] for _ in range(parts)]
    sizes = [0] * parts
    for task in sorted(tasks, key=lambda task: -size_of([task])):
        part = sizes.index(min(sizes))
        shares[part].append(task)
        sizes[part] += size_of([task])
    return shares


def _windows_of(recording: Recording, seconds: float, cutting: Windows) -> list[Footage]:
    footage = recording.record.footage
    if footage.video is None:
        return [footage]
    start, end = footage.start or 0.0, footage.end or seconds
    if start >= seconds:
        raise UserError(f'the clip starts at {start:g} s, and the video ends at {seconds:g} s')
    bounds = cutting.within(start, min(end, seconds)) if recording.is_cut else [(start, end)]
    return [footage._replace(start=start, end=end) for start, end in bounds]


def _as_tasks(pending: Sequence[Pending]) -> Iterator[Task]:
    videos: dict[tuple, list[Pending]] = defaultdict(list)
    images: dict[Footage, list[Pending]] = defaultdict(list)
    for each in pending:
        footage = each.recording.record.footage
        (videos[footage.video, footage.cameras] if footage.video else images[footage]).append(each)
    yield from videos.values()
    clips = list(images.values())
    for start in range(0, len(clips), _IMAGE_CLIPS_A_TASK):
        yield [each for clip in clips[start : start + _IMAGE_CLIPS_A_TASK] for each in clip]


def _measure(videos: Sequence[str | None]) -> dict[str | None, float | UserError]:
    def length_or_error(path: str) -> float | UserError:
        try:
            return video_length(path)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which holds the decoder

    paths = list(dict.fromkeys(filter(None, videos)))
    with ThreadPoolExecutor() as threads:
        lengths = threads.map(length_or_error, paths)
        shown = tqdm(lengths, 'Opening', len(paths), leave=False, unit='video', delay=2)
        return dict(zip(paths, shown, strict=True))


def _enter(inputs: Inputs, journal: Journal, model: Any) -> Iterator[float | None]:
    """Enters each recording with a version of its files and of the columns that the model reads."""
    columns = columns_read_by([model.encoder, *model.hints.values()])
    version_of, written = cache(file_version), journal.note(FIRST_VERSION_UNTIL)
    for place, each in enumerate(inputs.recordings):
        record = each.record._replace(fields=select_columns(each.record.fields, columns))
        version = digest_of([files_digest(record, version_of), each.is_cut, dict(record.fields)])
        is_same = (earlier := journal.version_of(each.name)) == version
        if written and not is_same and earlier == _first_version(record, each.is_cut):
            # That version has the footage's times, but not those of the files in a folder.
            is_same = not changed_since(record._replace(footage=Footage()), written)
        yield journal.enter(each, version, is_same, model.list_choices, place * bool(inputs.table))


def _first_version(record: Record, is_cut: bool) -> str:
    """Returns a recording's version as version 1 of the journal stored it."""
    read = first_row_digest(record) if record.fields else None
    return json.dumps([list(map(stamp_of, record.footage.files)), is_cut, read])

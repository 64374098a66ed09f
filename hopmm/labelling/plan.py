"""What is left to answer, as tasks for the processes and their workers."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from hopmm.engine.answer_file import input_of
from hopmm.errors import UserError
from hopmm.labelling.journal import Journal, Query
from hopmm.labelling.recordings import Inputs, Recording
from hopmm.labelling.windows import Windows
from hopmm.media import Footage
from hopmm.media.video import video_length
from hopmm.models.token_source import columns_read_by
from hopmm.readers import Problem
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
    columns = columns_read_by([model.encoder, *model.hints.values()])
    known = [
        journal.enter(each, _version_of(each, columns), place if inputs.table else 0)
        for place, each in enumerate(inputs.recordings)
    ]
    pairs = list(zip(inputs.recordings, known, strict=True))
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


def _version_of(recording: Recording, columns: set[str] | None) -> str:
    """Returns a version that changes with the files' sizes and times, or the columns in use."""
    record = recording.record
    # A file inside a zip or parquet file takes that file's size and modification time.
    places = ([Path(file), *Path(file).parents] for file in record.footage.files)
    states = [os.stat(next(filter(os.path.exists, own))) for own in places]
    stamps = [(state.st_size, state.st_mtime_ns) for state in states]
    fields = select_columns(record.fields, columns)
    read = input_of(record._replace(fields=fields)) if fields else None
    return json.dumps([stamps, recording.is_cut, read])

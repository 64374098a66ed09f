"""The windows that are left to answer, as tasks for the processes and their workers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from tqdm import tqdm

from hopmm.errors import UserError
from hopmm.labelling.inputs import Recording
from hopmm.labelling.journal import Journal, Query
from hopmm.labelling.workers import Failure, run_in_workers
from hopmm.media import Footage
from hopmm.media.timeline import Timeline
from hopmm.media.video import bounds_of, open_video
from hopmm.models.hints.columns import column_words
from hopmm.models.sources.column import column_sources
from hopmm.readers import Problem
from hopmm.utils.limits import MAX_OVERLAP

_DEFAULT_SECONDS = 4.0
_SHORTEST = 0.01
_IMAGE_CLIPS_A_TASK = 32


@dataclass(frozen=True)
class Windows:
    """How a video is cut into windows. Both values are seconds, rounded to the millisecond."""

    length: float
    stride: float

    @classmethod
    def of(cls, length: float | None, stride: float | None) -> 'Windows':
        """Validates the values and fills in the defaults, with which windows do not overlap."""
        length = _DEFAULT_SECONDS if length is None else length
        stride = length if stride is None else stride
        for name, seconds in (('--window', length), ('--stride', stride)):
            if not isinstance(seconds, int | float) or not _SHORTEST <= seconds < math.inf:
                raise UserError(f'{name} must be seconds from {_SHORTEST} up, not {seconds!r}')
        if length > MAX_OVERLAP * stride:
            raise UserError(f'--window may be up to {MAX_OVERLAP} times --stride; raise the stride')
        return cls(float(length), float(stride))

    def within(self, start: float, end: float) -> list[tuple[float, float]]:
        """Returns each window's (start, end), until one reaches `end`. That may be shorter."""
        first, last, length, stride = (
            round(1000 * seconds) for seconds in (start, end, self.length, self.stride)
        )
        starts = range(first, min(last, last - length + stride), stride) or [first]
        return [(each / 1000, min(each + length, max(last, each + 1)) / 1000) for each in starts]


class Pending(NamedTuple):
    """A recording that lacks some answers."""

    recording: Recording
    seconds: float
    """The length of the video."""
    queries: Sequence[Query]
    total: int
    """The number of windows in the recording."""
    timeline: Timeline | None
    """That of the video, if this run has scanned it."""

    @property
    def done(self) -> frozenset[int]:
        """The numbers of the windows in which every query is answered."""
        return frozenset.intersection(*(query.answered for query in self.queries))

    @property
    def left(self) -> int:
        return self.total - len(self.done)

    @property
    def origin(self) -> str:
        return self.recording.record.origin

    @property
    def files(self) -> tuple[str, ...]:
        return self.recording.record.footage.files

    def windows(self, cutting: Windows) -> list[tuple[int, Footage]]:
        """Returns the windows that still lack an answer, each with its index."""
        windows, done = _windows_of(self.recording, self.seconds, cutting), self.done
        return [(number, each) for number, each in enumerate(windows) if number not in done]


Task = Sequence[Pending]
"""All the work on one video, or on a few images. Tasks do not depend on the world size."""


def plan_tasks(
    pairs: Sequence[tuple[Recording, float | None]],
    journal: Journal,
    cutting: Windows,
    model: Any,
    max_new_tokens: int,
    workers: int,
) -> tuple[list[Task], list[Problem]]:
    """Plans the remaining work, from `enter_recordings`. Only new videos are opened."""
    new = [each.record.footage.video for each, seconds in pairs if seconds is None]
    timelines = _measure(new, workers)
    scanned: dict[str | None, Timeline] = {
        path: own for path, own in timelines.items() if not isinstance(own, str)
    }
    # Only the workers open videos, since a decoder may crash.
    lengths = {each.record.footage.video: seconds for each, seconds in pairs if seconds}
    lengths |= {path: own.length for path, own in scanned.items()}
    for source in column_sources(model):
        source.check_table((each.record for each, _ in pairs), lengths=lengths)
    hints, pending, problems = column_words(model), [], []
    for recording, seconds in pairs:
        origin, footage = recording.record.origin, recording.record.footage
        try:
            length, fault = _length_of(footage, timelines) if seconds is None else (seconds, None)
            if fault and not recording.is_cut:
                raise UserError(fault)
            count = len(_windows_of(recording, length, cutting))
            if count > 1:
                _refuse_lists(hints, recording.record.fields)
        except UserError as error:
            problems.append(Problem(origin, str(error)))
            continue
        if fault:
            problems.append(Problem(origin, fault))
        journal.set_length(recording.name, length, is_whole=not fault)
        for question in recording.questions:
            journal.ask(recording.name, question, max_new_tokens)
        queries = journal.listed_queries(recording.name)  # a changed file redoes earlier questions
        if any(len(query.answered) < count for query in queries):
            pending.append(Pending(recording, length, queries, count, scanned.get(footage.video)))
    return list(_as_tasks(pending)), problems


def size_of(tasks: Sequence[Task]) -> int:
    return sum(pending.left for task in tasks for pending in task)


def count_answers(tasks: Sequence[Task]) -> int:
    """Counts the answers that these tasks will produce."""
    return sum(p.total - len(q.answered) for task in tasks for p in task for q in p.queries)


def divide(tasks: Sequence[Task], parts: int) -> list[list[Task]]:
    """Balances the tasks over `parts`: longest first, each to the part with the least work."""
    shares: list[list[Task]] = [[] for _ in range(parts)]
    sizes = [0] * parts
    for task in sorted(tasks, key=lambda task: -size_of([task])):
        part = sizes.index(min(sizes))
        shares[part].append(task)
        sizes[part] += size_of([task])
    return shares


def _refuse_lists(hints: Sequence[Any], fields: Mapping[str, Any]) -> None:
    """Every window gets its row's cells, so a value for each frame would repeat in all of them."""
    for column, values in chain.from_iterable(hint.cells(fields).items() for hint in hints):
        if len(values) > 1:
            raise UserError(
                f'"{column}" lists a value for each frame, and the video is cut into windows; '
                'give each window its own row, with "start" and "end"'
            )


def _windows_of(recording: Recording, seconds: float, cutting: Windows) -> list[Footage]:
    footage = recording.record.footage
    if footage.video is None:
        return [footage]
    start, end = bounds_of(footage, seconds)
    bounds = cutting.within(start, end) if recording.is_cut else [(start, footage.end or end)]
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


def _measure(videos: Sequence[str | None], workers: int) -> dict[str, Timeline | str]:
    """Returns each video's timeline, or why it has none."""
    paths = list(dict.fromkeys(filter(None, videos)))
    shares = [paths[worker::workers] for worker in range(workers)]
    results = run_in_workers(_scan, shares) if workers else chain.from_iterable(map(_scan, paths))
    return dict(
        (each.job, f'cannot read {each.job}: {each.cause}') if isinstance(each, Failure) else each
        for each in tqdm(results, 'Opening', len(paths), leave=False, unit='video', delay=2)
    )


def _scan(path: str) -> Iterator[tuple[str, Timeline | str]]:
    try:
        with open_video(Footage(video=path)) as player:
            yield path, player.timeline
    except UserError as error:
        yield path, str(error)


def _length_of(footage: Footage, timelines: dict[str, Timeline | str]) -> tuple[float, str | None]:
    """Returns the length of the footage's video, and the fault that shortens the footage."""
    if footage.video is None:
        return 0.0, None
    if isinstance(timeline := timelines[footage.video], str):
        raise UserError(timeline)
    fault = timeline.fault_before(footage.end)
    return timeline.length, fault and f'cannot read all of {footage.video}: {fault}'

"""Workers decode each task once, in order, and prepare its windows in batches."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, product
from operator import attrgetter
from typing import Any, NamedTuple

from hopmm.engine.batches import in_shared_memory
from hopmm.errors import UserError, some_of
from hopmm.labelling.plan import Pending, Task, Windows, divide
from hopmm.labelling.workers import Failure, run_in_workers
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.media.timeline import Span
from hopmm.media.video import note_surprises, open_video, read_clips
from hopmm.models.feature_cache import frame_key
from hopmm.models.preparing import Preparer
from hopmm.readers import Problem
from hopmm.structures import Frame, PreparedBatch, Sample
from hopmm.utils.processes import heartbeat

_BYTES_A_BATCH = 128_000_000  # of frames; 20 in 1080p
_BYTES_TO_SEND = 512_000_000  # a batch's requests run side by side, so a small one idles a server


class Window(NamedTuple):
    """A decoded window, with a sample for each query that is still unanswered."""

    origin: str
    """The origin of the window's recording, for error messages."""
    number: int
    footage: Footage
    queries: list[int]
    samples: list[Sample]


@dataclass
class Batch:
    """Consecutive windows of one task."""

    task: str
    windows: list[Window] = field(default_factory=list)
    prepared: PreparedBatch | None = None
    waiting: set[Hashable] = field(default_factory=set)
    """The keys of the frames that the task's later batches may show."""
    problems: list[Problem] = field(default_factory=list)
    passed_over: int = 0
    """The number of windows that were skipped because of `problems`."""

    @property
    def samples(self) -> list[Sample]:
        return [sample for window in self.windows for sample in window.samples]


def load_batches(
    tasks: Sequence[Task], cutting: Windows, model: Any, batch_size: int, workers: int
) -> Iterator[Batch]:
    """Yields the batches, in order within each task. With 0 workers, this process loads them."""
    preparer = model.preparer()
    loader = _Loader(cutting, model.video, preparer, batch_size)
    in_this_process = chain.from_iterable(map(loader.load, tasks))
    for batch in _from_workers(loader, tasks, workers) if workers else in_this_process:
        if batch.prepared:
            is_on_gpu = next(model.parameters()).is_cuda
            prepared = batch.prepared.pin_memory() if is_on_gpu else batch.prepared
            batch.prepared = prepared.with_renderings(preparer.renderings)
        yield batch


class _Wanted(NamedTuple):
    """A window whose frames are yet to be read."""

    pending: Pending
    number: int
    footage: Footage

    @property
    def origin(self) -> str:
        return self.pending.origin

    def showing(self, frames: list[Frame]) -> Window:
        record = self.pending.recording.record
        clip = Sample('', frames, history=record.history, fields=record.fields, origin=self.origin)
        queries = [query for query in self.pending.queries if self.number not in query.answered]
        samples = [
            replace(clip, question=q.question.text, choices=q.question.choices) for q in queries
        ]
        return Window(self.origin, self.number, self.footage, [q.id for q in queries], samples)


_Read = Iterator[tuple[Window, list[Frame]]]
"""Each window, with the decoded frames that a later window may need."""


@dataclass
class _Loader:
    cutting: Windows
    sampling: VideoSampling
    preparer: Preparer | None
    """None for a model at an endpoint."""
    batch_size: int

    def load(self, task: Task) -> Iterator[Batch]:
        return map(self._prepare, self._batches_of(task))

    def load_into_shared_memory(self, task: Task) -> Iterator[Any]:
        return map(in_shared_memory, self.load(task))

    def _batches_of(self, task: Task) -> Iterator[Batch]:
        batch, problems, count = Batch(task[0].recording.name), list[Problem](), 0
        wanted = [_Wanted(each, *window) for each in task for window in each.windows(self.cutting)]
        read = self._read_video if wanted[0].footage.video else self._read_images
        for window, waiting in read(wanted, problems):
            heartbeat()
            if batch.windows and not self._fits([*batch.samples, *window.samples]):
                yield batch
                batch = Batch(batch.task)
            batch.windows.append(window)
            batch.waiting, count = set(map(frame_key, waiting)), count + 1
        problems = list(dict.fromkeys(problems))
        yield replace(batch, waiting=set(), problems=problems, passed_over=len(wanted) - count)

    def _read_images(self, wanted: list[_Wanted], problems: list[Problem]) -> _Read:
        for footage, group in groupby(wanted, attrgetter('footage')):
            alike = list(group)
            try:
                frames = read_footage(footage, self.sampling)
            except UserError as error:
                problems += [Problem(each.origin, str(error)) for each in alike]
            else:
                yield from ((each.showing(frames), frames) for each in alike)

    def _read_video(self, wanted: list[_Wanted], problems: list[Problem]) -> _Read:
        wanted = sorted(wanted, key=attrgetter('footage.end'))
        path, count = wanted[0].footage.video, 0
        try:
            with open_video(wanted[0].footage, wanted[0].pending.timeline) as player:
                clips = read_clips(player, [each.footage for each in wanted], self.sampling)
                for each, clip in zip(wanted, clips, strict=True):
                    count += 1
                    if clip.pause and each.pending.recording.is_cut:
                        problems.append(Problem(each.origin, f'{path} has no frames {clip.pause}'))
                    elif not clip.lost:
                        note_surprises(player, each.footage, clip.frames)
                        yield each.showing(clip.frames), clip.waiting
                problems += _name_damage(player.damage, wanted)
        except UserError as error:
            first_lost = {lost.origin: lost.footage.start for lost in reversed(wanted[count:])}
            for origin, start in first_lost.items():
                problems.append(Problem(origin, f'no labels from {start:g} s on: {error}'))

    def _fits(self, samples: Sequence[Sample]) -> bool:
        frames = {frame for sample in samples for frame in sample.frames}
        size = sum(frame.pixels.nbytes for frame in frames)
        limit = _BYTES_A_BATCH if self.preparer else _BYTES_TO_SEND
        return len(samples) <= self.batch_size and size <= limit

    def _prepare(self, batch: Batch) -> Batch:
        with suppress(UserError):  # the model will raise it again, for the window at fault
            if self.preparer:
                batch.prepared = self.preparer(batch.samples).with_renderings(())
        return batch


def _from_workers(loader: '_Loader', tasks: Sequence[Task], workers: int) -> Iterator[Batch]:
    """Passes over the rest of a task whose worker fails. Several clips are tried again singly."""
    loaded, suspects = Counter[str](), list[Task]()
    for result in run_in_workers(loader.load_into_shared_memory, divide(tasks, workers)):
        if not isinstance(result, Failure):
            loaded.update(window.origin for window in result.windows)
            yield result
            continue
        left = {each.origin: each.left - loaded[each.origin] for each in result.job}
        rest = [each for each in result.job if left[each.origin]]
        clips = [list(group) for _, group in groupby(rest, attrgetter('files'))]
        if len(clips) > 1:
            suspects += clips
            rest = []
        problems = [
            Problem(each.origin, f'cannot read {some_of(each.files)}: {result.cause}')
            for each in rest
        ]
        lost = sum(left[each.origin] for each in rest)
        yield Batch(result.job[0].recording.name, problems=problems, passed_over=lost)
    if suspects:
        yield from _from_workers(loader, suspects, workers)


def _name_damage(damage: Sequence[Span], wanted: Sequence[_Wanted]) -> Iterator[Problem]:
    """Yields one problem for each recording with a window that the damage touches."""
    touched: dict[str, set[Span]] = defaultdict(set)
    for each, span in product(wanted, damage):
        if span.start <= (each.footage.end or 0) and (each.footage.start or 0) < span.end:
            touched[each.origin].add(span)
    for origin, spans in touched.items():
        more = f', and in {len(spans) - 1} more places' if len(spans) > 1 else ''
        yield Problem(origin, f'{wanted[0].footage.video} is damaged {min(spans)}{more}')

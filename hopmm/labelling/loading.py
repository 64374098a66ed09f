"""Dataloader workers decode each task once, in order, and prepare its windows in batches."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hopmm.engine.loader_workers import start_patient_worker
from hopmm.engine.loading import in_shared_memory
from hopmm.errors import UserError
from hopmm.labelling.plan import Pending, Task, divide
from hopmm.labelling.windows import Windows
from hopmm.media import Footage, VideoSampling
from hopmm.media.loading import read_footage
from hopmm.media.video import read_stretches
from hopmm.models.preparing import Preparer
from hopmm.models.token_source import frame_key
from hopmm.readers import Problem
from hopmm.structures import Frame, PreparedBatch, Sample

_BYTES_A_BATCH = 128_000_000  # of frames; 20 in 1080p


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

    def pin_memory(self) -> 'Batch':
        return replace(self, prepared=self.prepared and self.prepared.pin_memory())


def load_batches(
    tasks: Sequence[Task], cutting: Windows, model: Any, batch_size: int, workers: int
) -> Iterator[Batch]:
    """Yields the batches, in order within each task. With 0 workers, this process loads them."""
    preparer = model.preparer() if hasattr(model, 'preparer') else None
    workers = min(workers, len(tasks))
    loader = DataLoader(
        _Batches(tasks, cutting, model.video, preparer, batch_size),
        batch_size=None,
        num_workers=workers,
        collate_fn=in_shared_memory if workers else None,
        pin_memory=next(model.parameters()).is_cuda,
        worker_init_fn=partial(start_patient_worker, None),
    )
    for batch in loader:
        if preparer and batch.prepared:
            batch.prepared = batch.prepared.with_renderings(preparer.renderings)
        yield batch


class _Wanted(NamedTuple):
    """A window whose frames are yet to be read."""

    pending: Pending
    number: int
    footage: Footage

    @property
    def origin(self) -> str:
        return self.pending.recording.record.origin

    def showing(self, frames: list[Frame]) -> Window:
        record = self.pending.recording.record
        clip = Sample('', frames, history=record.history, fields=record.fields, origin=self.origin)
        queries = [query for query in self.pending.queries if query.answered <= self.number]
        samples = [
            replace(clip, question=q.question.text, choices=q.question.choices) for q in queries
        ]
        return Window(self.origin, self.number, self.footage, [q.id for q in queries], samples)


_Read = Iterator[tuple[Window, list[Frame]]]
"""Each window, with the decoded frames that a later window may need."""


@dataclass(eq=False)
class _Batches(IterableDataset):
    tasks: Sequence[Task]
    cutting: Windows
    sampling: VideoSampling
    preparer: Preparer | None
    batch_size: int

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        for task in divide(self.tasks, worker.num_workers)[worker.id] if worker else self.tasks:
            yield from map(self._prepare, self._batches_of(task))

    def _batches_of(self, task: Task) -> Iterator[Batch]:
        batch, problems, count = Batch(task[0].recording.name), list[Problem](), 0
        wanted = [_Wanted(each, *window) for each in task for window in each.windows(self.cutting)]
        read = self._read_video if wanted[0].footage.video else self._read_images
        for window, waiting in read(wanted, problems):
            if batch.windows and not self._fits([*batch.samples, *window.samples]):
                yield batch
                batch = Batch(batch.task)
            batch.windows.append(window)
            batch.waiting, count = set(map(frame_key, waiting)), count + 1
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
        stretches = read_stretches([each.footage for each in wanted], self.sampling)
        for index, each in enumerate(wanted):
            try:
                frames, waiting = next(stretches)
            except UserError as error:
                first_lost = {lost.origin: lost.footage.start for lost in reversed(wanted[index:])}
                for origin, start in first_lost.items():
                    problems.append(Problem(origin, f'no labels from {start:g} s on: {error}'))
                return
            yield each.showing(frames), waiting

    def _fits(self, samples: Sequence[Sample]) -> bool:
        frames = {frame for sample in samples for frame in sample.frames}
        size = sum(frame.pixels.nbytes for frame in frames)
        return len(samples) <= self.batch_size and size <= _BYTES_A_BATCH

    def _prepare(self, batch: Batch) -> Batch:
        if self.preparer is not None:
            with suppress(UserError):  # the model will raise it again, for the window at fault
                batch.prepared = self.preparer(batch.samples).with_renderings(())
        return batch

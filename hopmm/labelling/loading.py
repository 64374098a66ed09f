"""A loader's workers decode each task once, in order, and prepare its windows in batches."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hopmm.engine.loader_workers import start_patient_worker
from hopmm.engine.loading import in_shared_memory
from hopmm.errors import UserError
from hopmm.labelling.plan import Pending, Task, divide, size_of
from hopmm.labelling.windows import Windows
from hopmm.media import Footage, VideoSampling
from hopmm.media.loading import read_footage
from hopmm.media.video import Stretch, read_stretches
from hopmm.models.preparing import Preparer
from hopmm.models.token_source import frame_key
from hopmm.readers import Problem
from hopmm.structures import PreparedBatch, Sample

_BYTES_A_BATCH = 128_000_000  # of frames; 20 in 1080p


class Window(NamedTuple):
    """With a sample for each query that lacks its answer."""

    origin: str
    """Its recording's."""
    number: int
    footage: Footage
    queries: list[int]
    samples: list[Sample]


@dataclass
class Batch:
    """Windows of one task that follow each other."""

    task: str
    windows: list[Window] = field(default_factory=list)
    prepared: PreparedBatch | None = None
    waiting: set[Hashable] = field(default_factory=set)
    """The keys of the frames that the task's later batches may show."""
    problems: list[Problem] = field(default_factory=list)
    passed_over: int = 0
    """How many windows the problems have cost."""

    @property
    def samples(self) -> list[Sample]:
        return [sample for window in self.windows for sample in window.samples]

    def pin_memory(self) -> 'Batch':
        return replace(self, prepared=self.prepared and self.prepared.pin_memory())


def load_batches(
    tasks: Sequence[Task], cutting: Windows, model: Any, batch_size: int, workers: int
) -> Iterator[Batch]:
    """Each task's come in order. With no workers, this process makes them."""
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
        for window, stretch in self._read(task, problems):
            if batch.windows and not self._fits([*batch.samples, *window.samples]):
                yield batch
                batch = Batch(batch.task)
            batch.windows.append(window)
            batch.waiting, count = set(map(frame_key, stretch.waiting)), count + 1
        yield replace(batch, waiting=set(), problems=problems, passed_over=size_of([task]) - count)

    def _read(self, task: Task, problems: list[Problem]) -> Iterator[tuple[Window, Stretch]]:
        wanted = [(each, *window) for each in task for window in each.windows(self.cutting)]
        if wanted[0][2].video is None:
            for footage, alike in groupby(wanted, lambda each: each[2]):
                rows = list(alike)
                try:
                    frames = read_footage(footage, self.sampling)
                except UserError as error:
                    problems += [
                        Problem(row[0].recording.record.origin, str(error)) for row in rows
                    ]
                else:
                    yield from ((_window(*row, frames), Stretch(frames, frames)) for row in rows)
            return
        wanted.sort(key=lambda each: each[2].end or 0)
        stretches = read_stretches([footage for *_, footage in wanted], self.sampling)
        for index, row in enumerate(wanted):
            try:
                stretch = next(stretches)
            except UserError as error:
                # In reverse, so that each recording's first lost window is the one that stays.
                lost = {p.recording.record.origin: f.start for p, _, f in reversed(wanted[index:])}
                problems += [
                    Problem(o, f'no labels from {t:g} s on: {error}') for o, t in lost.items()
                ]
                return
            yield _window(*row, stretch.frames), stretch

    def _fits(self, samples: Sequence[Sample]) -> bool:
        frames = {frame for sample in samples for frame in sample.frames}
        size = sum(frame.pixels.nbytes for frame in frames)
        return len(samples) <= self.batch_size and size <= _BYTES_A_BATCH

    def _prepare(self, batch: Batch) -> Batch:
        if self.preparer is not None:
            with suppress(UserError):  # the model will raise it again, for the window at fault
                batch.prepared = self.preparer(batch.samples).with_renderings(())
        return batch


def _window(pending: Pending, number: int, footage: Footage, frames: list) -> Window:
    record = pending.recording.record
    queries = [query for query in pending.queries if query.answered <= number]
    context: dict[str, Any] = dict(
        history=record.history, fields=record.fields, origin=record.origin
    )
    samples = [
        Sample(query.question.text, frames, choices=query.question.choices, **context)
        for query in queries
    ]
    return Window(record.origin, number, footage, [query.id for query in queries], samples)

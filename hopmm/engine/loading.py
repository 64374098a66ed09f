"""Has a data loader's workers prepare its batches, and hand them over without a copy."""

import math
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor
from torch.utils.data import DataLoader

from hopmm.datasets.dataset import sharing_frames
from hopmm.models.preparing import Preparer
from hopmm.structures import Frame, PreparedBatch, Sample

_ALIGNMENT = 64  # bytes


class LoadedRows(list):
    """What the loader's own `collate_fn` gave, bad rows too, with the batch of its samples."""

    batch: PreparedBatch
    checksums: dict[Frame, int]
    """Of the frames as they were prepared, if a hook might change them."""

    def pin_memory(self) -> 'LoadedRows':
        self.batch = self.batch.pin_memory()
        return self


class PreparingLoader:
    """Iterates over a loader, whose workers also do the CPU's share of a model's step.

    The loader itself still gives plain samples to anyone else.
    """

    def __init__(self, model: Any, with_answers: bool) -> None:
        self.model, self.with_answers = model, with_answers
        self._preparer: Preparer | None = None

    def __call__(self, loader: Any, is_hooked: bool = False) -> Iterator[Any]:
        """`is_hooked`: a user's hook gets the samples, and may keep them or draw on their frames.

        Each sample then has frames of its own, in the main process's own memory.
        """
        has_workers = isinstance(loader, DataLoader) and loader.num_workers
        if not has_workers or not hasattr(self.model, 'preparer'):
            yield from loader
            return
        if self._preparer is None or not loader.persistent_workers:  # those keep the first one
            self._preparer = self.model.preparer()
        preparer = self._preparer
        for loaded in self._start(loader, preparer, is_hooked):
            if isinstance(loaded, LoadedRows):
                loaded.batch = loaded.batch.with_renderings(preparer.renderings)
            yield loaded

    def _start(self, loader: DataLoader, preparer: Preparer, is_hooked: bool) -> Iterator[Any]:
        """The workers get copies of the loader's settings, which are then put back."""
        collate, pins, dataset = loader.collate_fn, loader.pin_memory, loader.dataset
        if share := getattr(self.model.feature_cache, 'share_index', None):
            share()
        loader.collate_fn = partial(_prepare, collate, preparer, self.with_answers, is_hooked)
        loader.pin_memory = pins or next(self.model.parameters()).is_cuda
        keeps_frames = getattr(collate, 'func', collate) in (list, pseudo_collate) and not is_hooked
        try:
            with sharing_frames(dataset) if keeps_frames else nullcontext():
                return iter(loader)
        finally:
            loader.collate_fn, loader.pin_memory = collate, pins


def has_users_hooks(runner: Any, stage: str) -> bool:
    """Whether a hook from outside hopmm and mmengine gets this stage's samples."""
    names = f'before_{stage}_iter', f'after_{stage}_iter', '_before_iter', '_after_iter'
    homes = {getattr(hook, name).__module__ for hook in runner.hooks for name in names}
    return any(not str(home).startswith(('hopmm.', 'mmengine.')) for home in homes)


def forget_changed_frames(loaded: Any) -> None:
    """After a hook. A frame's pictures and features are found by its digest, so that goes."""
    for frame, checksum in loaded.checksums.items() if isinstance(loaded, LoadedRows) else ():
        if checksum != _checksum(frame):
            vars(frame).pop('digest', None)


def with_prepared(inputs: dict[str, Any], loaded: Any) -> dict[str, Any]:
    """A data preprocessor's output, with what the workers have prepared for its samples."""
    if not isinstance(loaded, LoadedRows) or 'samples' not in inputs:
        return inputs
    return {**inputs, 'samples': loaded.batch.select(inputs['samples'])}


def _prepare(
    collate: Callable, preparer: Preparer, with_answers: bool, is_hooked: bool, items: list
) -> Any:
    collated = collate(items)
    if not isinstance(collated, list | tuple):
        return collated
    rows = LoadedRows(collated)
    batch = preparer([row for row in rows if isinstance(row, Sample)], with_answers)
    rows.batch = batch.with_renderings(())
    rows.checksums = {f: _checksum(f) for sample in batch for f in sample.frames if is_hooked}
    return rows if is_hooked else in_shared_memory(rows)


def _checksum(frame: Frame) -> int:
    return zlib.crc32(np.ascontiguousarray(frame.pixels).data)


class _Parcel:
    """Unpickles as its content, whose arrays lie in `block`."""

    def __init__(self, head: bytes, block: Tensor, spans: list[slice]) -> None:
        self._parts = head, block, spans

    def __reduce__(self) -> tuple[Callable, tuple]:
        return _unpack, self._parts


def in_shared_memory(content: Any) -> Any:
    """A pipe would cost the main process a copy of every frame, and tensors a socket call each."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(content, protocol=5, buffer_callback=buffers.append)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    *starts, size = accumulate(
        (math.ceil(len(a) / _ALIGNMENT) * _ALIGNMENT for a in arrays), initial=0
    )
    spans = [slice(start, start + len(a)) for start, a in zip(starts, arrays, strict=True)]
    with suppress(RuntimeError):  # a container's /dev/shm may be too small; the pipe still works
        block = torch.empty(max(size, 1), dtype=torch.uint8).share_memory_()
        for span, array in zip(spans, arrays, strict=True):
            block.numpy()[span] = array
        return _Parcel(head, block, spans)
    return content


def _unpack(head: bytes, block: Tensor, spans: list[slice]) -> Any:
    return pickle.loads(head, buffers=[block.numpy()[span] for span in spans])

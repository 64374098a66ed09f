"""Prepares batches in dataloader workers, and passes them on through shared memory."""

import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hopmm.models.feature_cache import MemoryFeatureCache
from hopmm.models.preparing import Preparer
from hopmm.structures import PreparedBatch, Sample

_ALIGNMENT = 64  # bytes


class LoadedRows(list):
    """The output of the dataloader's `collate_fn`, with bad rows, plus its `PreparedBatch`."""

    batch: PreparedBatch

    def pin_memory(self) -> 'LoadedRows':
        self.batch = self.batch.pin_memory()
        return self


class PreparingLoader:
    """Iterates over a dataloader, and has its workers do the model's CPU preprocessing too.

    Other code that iterates over the same dataloader still gets plain samples.
    """

    def __init__(self, model: Any, with_answers: bool) -> None:
        self.model, self.with_answers = model, with_answers
        self._preparer: Preparer | None = None

    def __call__(self, loader: Any) -> Iterator[Any]:
        if not (isinstance(loader, DataLoader) and loader.num_workers):
            yield from loader
            return
        # Persistent workers keep the first preparer.
        if self._preparer is None or not loader.persistent_workers:
            self._preparer = self.model.preparer()
        if (preparer := self._preparer) is None:  # a model at an endpoint
            yield from loader
            return
        for loaded in self._start(loader, preparer):
            if isinstance(loaded, LoadedRows):
                loaded.batch = loaded.batch.with_renderings(preparer.renderings)
            yield loaded

    def _start(self, loader: DataLoader, preparer: Preparer) -> Iterator[Any]:
        """Starts the workers with modified settings, then restores those of the dataloader."""
        collate, pins = loader.collate_fn, loader.pin_memory
        if isinstance(self.model.feature_cache, MemoryFeatureCache):
            self.model.feature_cache.share_index()
        loader.collate_fn = partial(_prepare, collate, preparer, self.with_answers)
        loader.pin_memory = pins or next(self.model.parameters()).is_cuda
        try:
            return iter(loader)
        finally:
            loader.collate_fn, loader.pin_memory = collate, pins


def with_prepared(inputs: dict[str, Any], loaded: Any) -> dict[str, Any]:
    """Adds what the workers have prepared to the data preprocessor's output."""
    if not isinstance(loaded, LoadedRows) or 'samples' not in inputs:
        return inputs
    return {**inputs, 'samples': loaded.batch.select(inputs['samples'])}


class _Parcel:
    """A wrapper that unpickles as its content, with the arrays as views of the shared `block`."""

    def __init__(self, head: bytes, block: Tensor, spans: list[slice]) -> None:
        self._parts = head, block, spans

    def __reduce__(self) -> tuple[Callable, tuple]:
        return _unpack, self._parts


def in_shared_memory(content: Any) -> Any:
    """Packs all the arrays in `content` into one block of shared memory.

    Through a pipe, the main process would have to copy every frame. Separate shared tensors would
    cost one socket call each.
    """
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


def _prepare(collate: Callable, preparer: Preparer, with_answers: bool, items: list) -> Any:
    collated = collate(items)
    if not isinstance(collated, list | tuple):
        return collated
    rows = LoadedRows(collated)
    batch = preparer([row for row in rows if isinstance(row, Sample)], with_answers)
    rows.batch = batch.with_renderings(())
    return in_shared_memory(rows)


def _unpack(head: bytes, block: Tensor, spans: list[slice]) -> Any:
    return pickle.loads(head, buffers=[block.numpy()[span] for span in spans])

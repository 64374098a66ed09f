import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import numpy as np
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler

from hopmm.registry import DATA_SAMPLERS

_Row = TypeVar('_Row')


@DATA_SAMPLERS.register_module()
class GlobalBatchSampler(Sampler[list[int]]):
    """Fixes each optimizer step's samples from (seed, step) alone; processes only divide them.

    Every sample comes once an epoch, so an epoch's last batch may be smaller. Iterating gives
    this process's share of each step from `start_step` to the end of that step's epoch.
    """

    sampler = None  # mmengine's DistSamplerSeedHook looks for one inside every batch sampler

    def __init__(
        self, dataset: Sized, global_batch_size: int, seed: int, shuffle: bool = True
    ) -> None:
        self.size = len(dataset)
        self.global_batch_size = global_batch_size
        self.seed = seed
        self.shuffle = shuffle
        self.rank, self.world_size = get_dist_info()
        self.start_step = 0
        self._epoch_and_order = (-1, np.arange(0))

    def __len__(self) -> int:
        return math.ceil(self.size / self.global_batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        end = (self.start_step // len(self) + 1) * len(self)
        for step in range(self.start_step, end):
            # A loader cannot give an empty batch. The loop drops this stand-in.
            yield self.share(step) or self.global_batch(step)[:1]

    def global_batch(self, step: int) -> list[int]:
        epoch, position = divmod(step, len(self))
        if self._epoch_and_order[0] != epoch:
            self._epoch_and_order = (epoch, self.order(epoch))
        order = self._epoch_and_order[1]
        start, end = (self.cut(order, n * self.global_batch_size) for n in (position, position + 1))
        return order[start:end].tolist()

    def cut(self, order: np.ndarray, position: int) -> int:
        """Where one batch ends and the next starts, at or near this position in the order."""
        return position

    def share(self, step: int) -> list[int]:
        return self.global_batch(step)[self.rank :: self.world_size]

    def order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.size)
        # RandomState, because numpy keeps its stream the same from version to version.
        return np.random.RandomState([self.seed, epoch]).permutation(self.size)


@DATA_SAMPLERS.register_module()
class ClipBatchSampler(GlobalBatchSampler):
    """Shuffles clips in place of rows, and gives each process a run of neighbouring rows.

    A clip's questions then share its features and its prefill. A step sees fewer scenes for that,
    so it is another optimisation, and may need a larger batch.

    Args:
        whole_clips: Moves each batch's end to the nearest end of a clip, by less than half a
            batch, so that the clip is not prefilled in two steps. Batches then vary in size, and
            an epoch keeps its number of steps.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        seed: int,
        shuffle: bool = True,
        whole_clips: bool = False,
    ) -> None:
        super().__init__(dataset, global_batch_size, seed, shuffle)
        self.whole_clips = whole_clips
        numbers: dict[Hashable, int] = {}
        footages = (dataset.get_data_info(index)['footage'] for index in range(self.size))
        keys = (footage if footage.files else row for row, footage in enumerate(footages))
        self.clips = np.array([numbers.setdefault(key, len(numbers)) for key in keys])

    def cut(self, order: np.ndarray, position: int) -> int:
        if not self.whole_clips or not 0 < position < self.size:
            return position
        reach = (self.global_batch_size - 1) // 2
        near = np.arange(position - reach, min(position + reach + 1, self.size))
        starts = near[self.clips[order[near]] != self.clips[order[near - 1]]]
        return int(min(starts, key=lambda start: abs(start - position), default=position))

    def share(self, step: int) -> list[int]:
        return np.array_split(self.global_batch(step), self.world_size)[self.rank].tolist()

    def order(self, epoch: int) -> np.ndarray:
        rows = super().order(epoch)
        # The first rows' ranks shuffle the clips, with no lead for those that have many rows.
        _, firsts = np.unique(self.clips, return_index=True)
        return rows[np.argsort(np.argsort(rows)[firsts][self.clips[rows]], kind='stable')]


def by_clip_and_length(
    rows: Iterable[_Row], clip_of: Callable[[_Row], Hashable], length_of: Callable[[_Row], Any]
) -> list[list[_Row]]:
    """Each clip's rows, with the longest clips first, so that neighbours need little padding."""
    clips: dict[Hashable, list[_Row]] = {}
    for row in rows:
        clips.setdefault(clip_of(row), []).append(row)
    return sorted(clips.values(), key=lambda own: max(map(length_of, own)), reverse=True)


def length_of(frames: int, row: Any) -> tuple[int, int]:
    """Of a sample or a record, roughly: a frame outweighs any text."""
    texts = [row.question, *row.references[:1], *(text for turn in row.history for text in turn)]
    return frames, sum(map(len, texts))

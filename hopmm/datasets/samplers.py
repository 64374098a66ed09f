import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import numpy as np
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler

from hopmm.errors import require_positive_int
from hopmm.registry import DATA_SAMPLERS

_Row = TypeVar('_Row')


@DATA_SAMPLERS.register_module()
class GlobalBatchSampler(Sampler[list[int]]):
    """The default training sampler, whose batches do not depend on the world size.

    The seed and the step number determine each global batch, and the ranks then divide it. Every
    sample appears once per epoch, so an epoch's last batch may be smaller. Iterating yields this
    rank's indices for each step, from `start_step` to the end of that step's epoch.

    Args:
        dataset: The dataset, which `QATrainLoop` passes.
        global_batch_size: The number of samples in one optimizer step, which the loop passes.
        seed: The seed of the shuffle, which the loop passes. It is the same on every rank.
        shuffle: Whether to shuffle the samples in each epoch.

    Examples:
        >>> from hopmm.datasets import GlobalBatchSampler
        >>> list(GlobalBatchSampler(range(5), global_batch_size=2, seed=0, shuffle=False))
        [[0, 1], [2, 3], [4]]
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
            # A dataloader cannot yield an empty batch, so yield a dummy that the loop drops.
            yield self.share(step) or self.global_batch(step)[:1]

    def global_batch(self, step: int) -> list[int]:
        """Returns the indices of a step's samples on all ranks. Steps count across epochs."""
        epoch, position = divmod(step, len(self))
        if self._epoch_and_order[0] != epoch:
            self._epoch_and_order = (epoch, self.order(epoch))
        order = self._epoch_and_order[1]
        start, end = (self.cut(order, n * self.global_batch_size) for n in (position, position + 1))
        return order[start:end].tolist()

    def cut(self, order: np.ndarray, position: int) -> int:
        """Returns the boundary between two batches, which a subclass may move from `position`."""
        return position

    def share(self, step: int) -> list[int]:
        """Returns this rank's part of a step's global batch."""
        return self.global_batch(step)[self.rank :: self.world_size]

    def order(self, epoch: int) -> np.ndarray:
        """Returns the indices of all samples, in this epoch's order."""
        if not self.shuffle:
            return np.arange(self.size)
        # RandomState, because numpy keeps its stream the same from version to version.
        return np.random.RandomState([self.seed, epoch]).permutation(self.size)


@DATA_SAMPLERS.register_module()
class ClipBatchSampler(GlobalBatchSampler):
    """A training sampler that shuffles clips instead of rows, so their questions stay together.

    Each rank gets consecutive rows, so the questions about a clip share its features and its
    prefill. Each step then sees fewer scenes, which changes the optimisation and may call for a
    larger batch.

    Args:
        dataset: The dataset, which `QATrainLoop` passes.
        global_batch_size: The number of samples in one optimizer step, which the loop passes.
        seed: The seed of the shuffle, which the loop passes. It is the same on every rank.
        shuffle: Whether to shuffle the clips, and the rows within them, in each epoch.
        whole_clips: Whether to move each batch's end to the nearest clip boundary, by less than
            half a batch, so that a clip is not prefilled in two steps. Batches then vary in size,
            but the number of steps per epoch stays the same.

    Examples:
        >>> from hopmm.datasets import ClipBatchSampler, QADataset
        >>> dataset = QADataset('train.jsonl')  # two clips with three questions each
        >>> sampler = ClipBatchSampler(dataset, global_batch_size=4, seed=0, whole_clips=True)
        >>> sorted(sorted(batch) for batch in sampler)
        [[0, 1, 2], [3, 4, 5]]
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
        # Order the clips by where each one's first row fell in the shuffle. Using one fixed row per
        # clip avoids favouring the clips that have many rows.
        _, firsts = np.unique(self.clips, return_index=True)
        return rows[np.argsort(np.argsort(rows)[firsts][self.clips[rows]], kind='stable')]


@DATA_SAMPLERS.register_module()
class MixedClipSampler(ClipBatchSampler):
    """A training sampler whose steps hold several clips, with some questions about each.

    Each epoch deals a clip's questions into even groups, and shuffles the groups. A group shares
    its clip's features and prefill, and a step still sees several scenes.

    Args:
        dataset: The dataset, which `QATrainLoop` passes.
        global_batch_size: The number of samples in one optimizer step, which the loop passes.
        seed: The seed of the shuffle, which the loop passes. It is the same on every rank.
        shuffle: Whether to shuffle in each epoch. If not, a clip's questions stay together.
        questions_per_clip: The most questions in a group. By default 8, or half a smaller step.

    Examples:
        >>> from hopmm.datasets import MixedClipSampler, QADataset
        >>> dataset = QADataset('train.jsonl')  # two clips with three questions each
        >>> sampler = MixedClipSampler(dataset, global_batch_size=6, seed=0)
        >>> sorted(sampler.global_batch(0)[:3]) in ([0, 1, 2], [3, 4, 5])
        True
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        seed: int,
        shuffle: bool = True,
        questions_per_clip: int | None = None,
    ) -> None:
        super().__init__(dataset, global_batch_size, seed, shuffle)
        if questions_per_clip is None:
            questions_per_clip = min(8, math.ceil(global_batch_size / 2))
        require_positive_int('questions_per_clip', questions_per_clip)
        self.questions_per_clip = questions_per_clip

    def order(self, epoch: int) -> np.ndarray:
        rows = super().order(epoch)
        if not self.shuffle:
            return rows
        groups = [
            group
            for clip in np.split(rows, np.flatnonzero(np.diff(self.clips[rows])) + 1)
            for group in np.array_split(clip, math.ceil(len(clip) / self.questions_per_clip))
        ]
        shuffled = np.random.RandomState([self.seed, epoch, 1]).permutation(len(groups))
        return np.concatenate([groups[number] for number in shuffled])


def by_clip_and_length(
    rows: Iterable[_Row], clip_of: Callable[[_Row], Hashable], length_of: Callable[[_Row], Any]
) -> list[list[_Row]]:
    """Groups rows by clip, and sorts the longest clips first so that batches need less padding."""
    clips: dict[Hashable, list[_Row]] = {}
    for row in rows:
        clips.setdefault(clip_of(row), []).append(row)
    return sorted(clips.values(), key=lambda own: max(map(length_of, own)), reverse=True)


def length_of(frames: int, row: Any) -> tuple[int, int]:
    """Returns a rough sort key for a sample or record: its frames, then its characters."""
    texts = [row.question, *row.references[:1], *(text for turn in row.history for text in turn)]
    return frames, sum(map(len, texts))

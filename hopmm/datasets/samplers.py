import math
from collections.abc import Iterator, Sized

import numpy as np
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler

from hopmm.registry import DATA_SAMPLERS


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
        start = position * self.global_batch_size
        return self._epoch_and_order[1][start : start + self.global_batch_size].tolist()

    def share(self, step: int) -> list[int]:
        return self.global_batch(step)[self.rank :: self.world_size]

    def order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.size)
        # RandomState, because numpy keeps its stream the same from version to version.
        return np.random.RandomState([self.seed, epoch]).permutation(self.size)

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.structures import Features

_ENTRY_OVERHEAD = 1024  # bytes of keys and tensor headers, so that tiny features are bounded too
_INDEX_SLOTS = 2**17


class MemoryFeatureCache:
    """Frozen features in memory. Past `max_gb`, the least recently used go.

    Args:
        on_device: Keeps them on the GPU, and not in pinned host memory. A hit then copies nothing.
    """

    def __init__(self, max_gb: float = 4.0, on_device: bool = False) -> None:
        if not isinstance(max_gb, int | float) or max_gb < 0:
            raise UserError(f'feature_cache.max_gb must be a number from 0 up, not {max_gb!r}')
        if not isinstance(on_device, bool):
            raise UserError(f'feature_cache.on_device must be True or False, not {on_device!r}')
        self.max_bytes, self.on_device = int(max_gb * 1e9), on_device
        self.used_bytes = 0
        self._entries: OrderedDict[Hashable, Features] = OrderedDict()
        # A table of the keys' hashes, for other processes. Of two in one slot, the later stays.
        self._index = torch.zeros(_INDEX_SLOTS, dtype=torch.long, device='cpu')

    def get(self, key: Hashable) -> Features | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, features: Features) -> None:
        if key in self._entries or _size(features) > self.max_bytes:
            return
        # Copied, since a view would keep its whole batch alive. Only the same CUDA stream reads
        # the copy again, so nothing need wait for it.
        self._entries[key] = {
            name: value.to(
                value.device if self.on_device else 'cpu', copy=True, non_blocking=value.is_cuda
            )
            for name, value in features.items()
        }
        self.used_bytes += _size(self._entries[key])
        number = _hash_of(key)
        self._index[number % _INDEX_SLOTS] = number
        while self.used_bytes > self.max_bytes:
            oldest, dropped = self._entries.popitem(last=False)
            self.used_bytes -= _size(dropped)
            self._index[_hash_of(oldest) % _INDEX_SLOTS] = 0

    def clear(self) -> None:
        self._entries.clear()
        self._index.zero_()
        self.used_bytes = 0

    def lookup(self, source: nn.Module, is_autocast: bool) -> Callable[[tuple], bool]:
        """Tells from a key's inputs whether `source`'s features are likely to be found.

        It works in any thread, and after `share_index` in other processes. A wrong guess costs
        time only.
        """
        return partial(_is_indexed, self._index, (id(source), is_autocast))

    def share_index(self) -> None:
        self._index.share_memory_()


def _is_indexed(index: Tensor, start: tuple, inputs: tuple) -> bool:
    number = _hash_of((*start, *inputs))
    return int(index[number % _INDEX_SLOTS]) == number


def _hash_of(key: Hashable) -> int:
    """The same in every process, which `hash` is not."""
    parts = key if isinstance(key, tuple) else (key,)
    text = repr([id(part) if isinstance(part, nn.Module) else part for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), 'big')


def _size(features: Features) -> int:
    return _ENTRY_OVERHEAD + sum(map(_held_bytes, features.values()))


def _held_bytes(tensor: Tensor) -> int:
    """PyTorch rounds pinned blocks up to a power of two."""
    is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return 1 << (tensor.nbytes - 1).bit_length() if is_pinned else tensor.nbytes

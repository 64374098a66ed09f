from collections import OrderedDict
from collections.abc import Hashable

from hopmm.errors import UserError
from hopmm.structures import Features

_ENTRY_OVERHEAD = 1024  # bytes of keys and tensor headers, so that tiny features are bounded too


class MemoryFeatureCache:
    """Frozen features in host memory. Past `max_gb`, the least recently used go."""

    def __init__(self, max_gb: float = 4.0) -> None:
        if not isinstance(max_gb, int | float) or max_gb < 0:
            raise UserError(f'feature_cache.max_gb must be a number from 0 up, not {max_gb!r}')
        self.max_bytes = int(max_gb * 1e9)
        self.used_bytes = 0
        self._entries: OrderedDict[Hashable, Features] = OrderedDict()

    def get(self, key: Hashable) -> Features | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, features: Features) -> None:
        if key in self._entries or _size(features) > self.max_bytes:
            return
        # Copied, since a view would keep its whole batch alive.
        self._entries[key] = {name: value.to('cpu', copy=True) for name, value in features.items()}
        self.used_bytes += _size(features)
        while self.used_bytes > self.max_bytes:
            self.used_bytes -= _size(self._entries.popitem(last=False)[1])

    def clear(self) -> None:
        self._entries.clear()
        self.used_bytes = 0


def _size(features: Features) -> int:
    return _ENTRY_OVERHEAD + sum(tensor.nbytes for tensor in features.values())

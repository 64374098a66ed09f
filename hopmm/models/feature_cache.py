"""The feature cache in memory, and the keys that frozen features are stored under."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.readers.findings.cells import file_cells_in
from hopmm.readers.findings.reading import version_of_findings
from hopmm.readers.frame_labels import FRAME_LABELS
from hopmm.structures import Context, Features, Frame, Sample
from hopmm.structures.context import select_columns

_ENTRY_OVERHEAD = 1024  # bytes of keys and tensor headers, so that tiny features are bounded too
_INDEX_SLOTS = 2**17


class FeatureCache(Protocol):
    """Stores one frame's frozen features under each key. It may evict any entry."""

    def get(self, key: Hashable) -> Features | None: ...

    def put(self, key: Hashable, features: Features) -> None: ...

    def clear(self) -> None: ...


class MemoryFeatureCache:
    """An in-memory LRU cache of frozen features.

    Args:
        max_gb: The size limit in GB. Beyond it, the least recently used features are evicted.
        on_device: Whether to keep the features on the GPU instead of in pinned host memory. A hit
            then needs no copy.
    """

    def __init__(self, max_gb: float = 4.0, on_device: bool = False) -> None:
        if not isinstance(max_gb, int | float) or max_gb < 0:
            raise UserError(f'feature_cache.max_gb must be a number from 0 up, not {max_gb!r}')
        if not isinstance(on_device, bool):
            raise UserError(f'feature_cache.on_device must be True or False, not {on_device!r}')
        self.max_bytes, self.on_device = int(max_gb * 1e9), on_device
        self.used_bytes = 0
        self._entries: OrderedDict[Hashable, Features] = OrderedDict()
        # A table of the keys' hashes, which other processes can read. If two keys collide in a
        # slot, the later one wins.
        self._index = torch.zeros(_INDEX_SLOTS, dtype=torch.long, device='cpu')

    def get(self, key: Hashable) -> Features | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, features: Features) -> None:
        if key in self._entries or _size(features) > self.max_bytes:
            return
        # Copy, since a view would keep its whole batch alive. The copy can be asynchronous, because
        # only the same CUDA stream reads it again.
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
        """Returns a function that guesses from a key's inputs whether its features are cached.

        The function works in any thread, and after `share_index` in other processes too. A wrong
        guess only costs time.
        """
        return partial(_is_indexed, self._index, (id(source), is_autocast))

    def share_index(self) -> None:
        self._index.share_memory_()


def cache_for(source: Any, encoder: Any, cache: FeatureCache | None) -> FeatureCache | None:
    """Returns the cache, or None if the part reads the tokens of an encoder that is training."""
    changes = 'visual' in source.reads and any(w.requires_grad for w in encoder.parameters())
    return None if changes else cache


class FeatureInputs(NamedTuple):
    """The inputs that a part's frozen features depend on, from which their cache key is made."""

    reads: frozenset[str]
    columns: Collection[str] | None

    @classmethod
    def of(cls, source: Any, encoder: Any) -> 'FeatureInputs':
        reads = frozenset(source.reads) - {'question_embeddings'}
        if 'visual' in reads:
            return cls(reads.union(encoder.reads), columns_read_by([source, encoder]))
        return cls(reads, source.reads_columns)

    def key(self, context: Context, row: int) -> tuple[Hashable, ...]:
        key: list[Hashable] = []
        if 'frames' in self.reads:
            key += [frame_key(context.frames[row]), *context.frames[row].variant]
        if 'clips' in self.reads:
            clip = context.clips[row]
            key.append((clip.position, *map(frame_key, clip.frames)))
        if self.reads & {'questions', 'question_embeddings'}:
            key.append(context.questions[row])
        if 'fields' in self.reads:
            read = select_columns(context.fields[row], self.columns).values()
            versions = [version_of_findings(cell) for each in read for cell in file_cells_in(each)]
            key += [fields_key(context.fields[row], self.columns), *map(repr, versions)]
        return tuple(key)


def columns_read_by(parts: Iterable[Any]) -> set[str] | None:
    """Returns the columns that the parts read, or None if one of them may read any column."""
    declared = [part.reads_columns for part in parts if 'fields' in part.reads]
    return None if None in declared else {name for each in declared for name in each or ()}


def clip_key(
    sample: Sample, reads: Collection[str], columns: Collection[str] | None = None
) -> Hashable:
    """Returns a key that is equal for samples that look the same to parts with these `reads`."""
    question = sample.question if {'questions', 'question_embeddings'} & set(reads) else None
    fields = fields_key(sample.fields, columns) if 'fields' in reads else None
    kind = fields_key(sample.fields, [FRAME_LABELS, 'benchmark'])  # is it a video, for a base?
    return question, fields, kind, *map(frame_key, sample.frames)


def fields_key(fields: Mapping, columns: Collection[str] | None) -> str:
    read = dict(select_columns(fields, columns))
    # A cell's text is not enough: its paths depend on the table, and its entries on the images.
    files = [(cell.paths, cell.images) for value in read.values() for cell in file_cells_in(value)]
    return json.dumps([read, files] if files else read, sort_keys=True, default=_as_plain)


def frame_key(frame: Frame) -> Hashable:
    """Identifies a frame in the cache key of each part that reads `frames`."""
    return frame.digest, frame.time, frame.camera


def _is_indexed(index: Tensor, prefix: tuple, inputs: tuple) -> bool:
    number = _hash_of((*prefix, *inputs))
    return int(index[number % _INDEX_SLOTS]) == number


def _hash_of(key: Hashable) -> int:
    """Hashes a key identically in every process, unlike the built-in `hash`."""
    parts = key if isinstance(key, tuple) else (key,)
    text = repr([id(part) if isinstance(part, nn.Module) else part for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), 'big')


def _size(features: Features) -> int:
    return _ENTRY_OVERHEAD + sum(map(_held_bytes, features.values()))


def _held_bytes(tensor: Tensor) -> int:
    """Returns a tensor's real size. PyTorch rounds pinned blocks up to a power of two."""
    is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return 1 << (tensor.nbytes - 1).bit_length() if is_pinned else tensor.nbytes


def _as_plain(value: object) -> object:
    # A long array's repr is abbreviated, so different arrays could get the same key.
    return value.tolist() if hasattr(value, 'tolist') else repr(value)

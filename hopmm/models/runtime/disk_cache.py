"""Caches frozen features on disk, as FOLDER/v1/SOURCE/XX/INPUTS.safetensors with hashed names."""

import hashlib
import inspect
import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from hopmm.config.components import settings_of
from hopmm.errors import HopmmWarning, UserError
from hopmm.models import Encoder
from hopmm.models.feature_cache import MemoryFeatureCache
from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.structures import Context, Features, InView, View

FORMAT_VERSION = 1
_CHECK_EVERY = 500  # a source's first hit is recomputed, and then one hit in this many


class DiskFeatureCache(MemoryFeatureCache):
    """Reads the features that `hopmm cache` has stored, and caches any others in memory.

    A source's folder is named by a hash of its config, code and frozen weights, so stale features
    are not found. To catch changes that the hash misses, an occasional hit is recomputed and
    compared.

    Args:
        model: The model whose features are cached.
        folder: The cache folder.
        max_gb: The size limit of the in-memory cache, in GB.
        on_device: Whether to keep the in-memory cache on the GPU.
    """

    def __init__(
        self,
        model: nn.Module,
        folder: str | os.PathLike,
        max_gb: float = 4.0,
        on_device: bool = False,
    ) -> None:
        super().__init__(max_gb, on_device)
        self.root = Path(folder, f'v{FORMAT_VERSION}')
        self.is_writing = False
        self.bytes_written: Counter[nn.Module] = Counter()
        self._encoder = next((part for part in model.modules() if isinstance(part, Encoder)), None)
        self._folders: dict[nn.Module, Path] = {}
        self._hits: Counter[nn.Module] = Counter()
        self._spot_checks: dict[Hashable, Features] = {}

    def get(self, key: Any) -> Features | None:
        if (features := super().get(key)) is not None:
            return features
        path = self._path(key)
        try:
            features = load_file(path)
        except FileNotFoundError:
            return None
        except SafetensorError:
            message = f'{path} is damaged, and is computed again; `hopmm cache` mends it'
            warnings.warn(message, HopmmWarning, stacklevel=2)
            return None
        self._hits[key[0]] += 1
        if self._hits[key[0]] % _CHECK_EVERY == 1:
            self._spot_checks[key] = features
            return None
        return features

    def put(self, key: Any, features: Features) -> None:
        if (stored := self._spot_checks.pop(key, None)) is not None:
            if not _agree(stored, features, tolerance=0.05 if key[1] else 1e-3):
                raise UserError(
                    f'{self._folders[key[0]]} holds other features than {type(key[0]).__name__} '
                    'now gives; delete that folder, and run `hopmm cache` again'
                )
        elif self.is_writing:
            self.bytes_written[key[0]] += self._write(self._path(key), features)
        if not self.is_writing:
            super().put(key, features)

    def clear(self) -> None:
        """Empties the in-memory cache and forgets the folders, after the weights have changed."""
        super().clear()
        self._folders.clear()

    def lookup(self, source: nn.Module, is_autocast: bool) -> Callable[[tuple], bool]:
        in_memory = super().lookup(source, is_autocast)
        return partial(_is_stored, in_memory, self._folder(source), is_autocast)

    def _write(self, path: Path, features: Features) -> int:
        draft = path.with_suffix(f'.{uuid4().hex}')  # Two processes may write the same frame.
        content = save(
            {name: tensor.cpu().contiguous().clone() for name, tensor in features.items()}
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            draft.replace(path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise UserError(f'cannot write {path}: {error.strerror}') from error
        return len(content)

    def _path(self, key: Any) -> Path:
        source, *inputs = key
        return _file_in(self._folder(source), inputs)

    def _folder(self, source: Any) -> Path:
        if source not in self._folders:
            parts: list[Any] = [source, self._encoder] if 'visual' in source.reads else [source]
            view = getattr(source if isinstance(source, Encoder) else self._encoder, 'view', None)
            dependencies = [view, *(fact for part in parts for fact in _dependencies_of(part))]
            dependencies += [
                _source_of_rendering(each) for part in parts for each in part.renderings(view)
            ]
            name = f'{type(source).__name__}-{_hash(dependencies)[:16]}'
            self._folders[source] = self.root / name
        return self._folders[source]


def _file_in(folder: Path, inputs: list) -> Path:
    name = _hash(inputs)[:32]
    return folder / name[:2] / f'{name}.safetensors'


def _is_stored(
    in_memory: Callable[[tuple], bool], folder: Path, is_autocast: bool, inputs: tuple
) -> bool:
    return in_memory(inputs) or _file_in(folder, [is_autocast, *inputs]).is_file()


def _dependencies_of(part: Any) -> Iterator[Any]:
    """Yields what determines a part's features: its config, its code and its frozen weights."""
    left_out = {'pretrained', *getattr(part, 'unused_by_extract', ())}
    settings = {**settings_of(part), **getattr(part, 'settings_from_files', {})}
    yield {key: value for key, value in settings.items() if key not in left_out}
    yield transformers.__version__, *map(_source_of, (View, Context, InView))
    yield [held.architecture for held in pretrained_parts(part).values()]
    yield part.tokenizer.get_vocab() if hasattr(part, 'tokenizer') else None
    classes = {kind for module in part.modules() for kind in type(module).__mro__}
    for module in sorted({kind.__module__ for kind in classes}):
        if module.partition('.')[0] not in ('builtins', 'torch', 'transformers'):
            yield _source_of(next(kind for kind in classes if kind.__module__ == module))
    known = {
        name: held.fingerprint
        for name, held in pretrained_parts(part).items()
        if held.fingerprint and not held.overwritten
    }
    yield known
    for name, tensor in part.state_dict(keep_vars=True).items():
        if not tensor.requires_grad and not name.startswith(tuple(f'{n}.' for n in known)):
            yield hashlib.sha256(tensor.cpu().flatten().view(torch.uint8).numpy().data).hexdigest()


def _source_of(kind: Any) -> str:
    try:
        return inspect.getsource(inspect.getmodule(kind) or kind)
    except (OSError, TypeError):  # as in a notebook; the spot checks remain
        return kind.__qualname__


def _source_of_rendering(rendering: Any) -> str:
    function = getattr(rendering, 'func', rendering)  # of a partial
    return _source_of(function if inspect.isroutine(function) else type(function))


def _hash(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()


def _agree(stored: Features, fresh: Features, tolerance: float) -> bool:
    """Whether at least half the tokens match. Other hardware may swap queries with close scores."""
    if {n: t.shape[1:] for n, t in stored.items()} != {n: t.shape[1:] for n, t in fresh.items()}:
        return False
    for name, tensor in fresh.items():
        # Each may have been padded to the longest row of its own call.
        pair = [torch.atleast_1d(x).cpu().float().nan_to_num() for x in (tensor, stored[name])]
        new, old = pad_sequence(pair, batch_first=True)[..., None].flatten(2)
        differs = (new - old).norm(dim=1) > tolerance * new.norm(dim=1)
        if differs.sum() > 0.5 * (new.any(dim=1) | old.any(dim=1)).sum():  # padding always agrees
            return False
    return True

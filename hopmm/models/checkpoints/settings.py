"""Compares a model's config with a checkpoint's, for the changes that tensors do not show."""

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from hopmm.errors import UserError

# They do not change what the weights compute. For `pretrained`, the fingerprint decides.
_HARMLESS = {'pretrained', 'max_new_tokens', 'max_length', 'freeze', 'freeze_embeddings'}


def check_settings(then: Mapping, now: Mapping, checkpoint: str) -> None:
    """Another `type` is an error: Parallel and Sequential fusion, say, have the same tensors.

    Any other change may be meant, such as a larger `top_k` at test time, and is a warning.
    """
    before, after = dict(_flatten(then, 'model')), dict(_flatten(now, 'model'))
    changes = {
        key: f'{key} was {before.get(key, "not set")} and is now {after.get(key, "not set")}'
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    }
    for key, change in changes.items():
        if key.endswith('.type'):
            raise UserError(
                f'{checkpoint} does not fit this model: {change}; '
                'use the config that it was trained with'
            )
    if changes:
        message = f'{checkpoint} was trained with other settings: {"; ".join(changes.values())}'
        warnings.warn(message, stacklevel=2)


def _flatten(cfg: Mapping, where: str) -> Iterator[tuple[str, Any]]:
    if where == 'model.hints':
        yield 'the order of model.hints', [name for name in cfg if cfg[name] is not None]
    for key, value in cfg.items():
        if key == 'type':  # a name, a dotted path or the class itself
            yield f'{where}.type', getattr(value, '__name__', value).rpartition('.')[2]
        elif isinstance(value, Mapping):
            yield from _flatten(value, f'{where}.{key}')
        elif value is not None and key not in _HARMLESS:
            yield f'{where}.{key}', json.dumps(value, default=str)

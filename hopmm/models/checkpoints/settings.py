"""Compares a model's config with a checkpoint's, for the changes that tensors do not show."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hopmm.errors import UserError

# They do not change what the weights compute. For `pretrained`, the fingerprint decides.
_HARMLESS = {
    'pretrained',
    'max_new_tokens',
    'max_length',
    'freeze',
    'freeze_embeddings',
    'allow_mismatch',
}
_HINT_ORDER = 'the order of model.hints'


def added_parts(then: Mapping, now: Mapping) -> list[str]:
    """The hints, as `hints.NAME`, and the `fusion` that `now` has and `then` did not."""
    before = then.get('hints') or {}
    new = [
        f'hints.{n}' for n, hint in (now.get('hints') or {}).items() if hint and not before.get(n)
    ]
    return [*new, 'fusion'] if now.get('fusion') and not then.get('fusion') else new


def modules_of(parts: Sequence[str]) -> Iterator[str]:
    """Each of `added_parts`, and the modules that exist for its sake."""
    for part in parts:
        name = part.removeprefix('hints.')
        yield from (part, f'fusion.projections.{name}', f'fusion.layers.{name}')
        if part == 'fusion':
            yield 'adapter.off_grid'


def check_settings(then: Mapping, now: Mapping, checkpoint: str, new: Sequence[str] = ()) -> None:
    """Another `type` is an error: Parallel and Sequential fusion, say, have the same tensors.

    Any other change may be meant, such as a larger `top_k` at test time, and is a warning.
    """
    before, after = dict(_flatten(then, 'model')), dict(_flatten(now, 'model'))
    expected = (*(f'model.{part}.' for part in new), _HINT_ORDER) if new else ()
    changes = {
        key: f'{key} was {before.get(key, "not set")} and is now {after.get(key, "not set")}'
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key) and not key.startswith(expected)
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
        yield _HINT_ORDER, [name for name in cfg if cfg[name] is not None]
    for key, value in cfg.items():
        if key == 'type':  # a name, a dotted path or the class itself
            yield f'{where}.type', getattr(value, '__name__', value).rpartition('.')[2]
        elif isinstance(value, Mapping):
            yield from _flatten(value, f'{where}.{key}')
        elif value is not None and key not in _HARMLESS:
            yield f'{where}.{key}', json.dumps(value, default=str)

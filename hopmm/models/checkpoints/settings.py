"""Compares a model's config with a checkpoint's, for the changes that tensors do not show."""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from hopmm.errors import HopmmWarning, UserError

# These keys do not change what the weights compute. `pretrained` and `base` are checked by the
# weights' fingerprint instead.
_HARMLESS = {
    *('pretrained', 'base', 'max_new_tokens', 'max_length', 'allow_mismatch'),
    *('freeze', 'freeze_embeddings', 'attention', 'recompute', 'fused', 'foreach'),
}
LORAS = ('llm.lora', 'encoder.lora')
_HINT_ORDER = 'the order of model.hints'


def added_parts(then: Mapping, now: Mapping) -> list[str]:
    """Returns the parts (`hints.NAME`, `fusion` or a LoRA) that `now` has and `then` lacks."""

    def parts(cfg: Mapping) -> list[str]:
        hints = {f'hints.{name}': hint for name, hint in (cfg.get('hints') or {}).items()}
        loras = {name: (cfg.get(name.partition('.')[0]) or {}).get('lora') for name in LORAS}
        others = {'fusion': cfg.get('fusion'), **loras}
        return [name for name, part in {**hints, **others}.items() if part is not None]

    return [name for name in parts(now) if name not in parts(then)]


def removed_hints(then: Mapping, now: Mapping) -> list[str]:
    """Returns the hints that only `then` has, if it has learnt to answer without them."""
    gone = added_parts(now, then) if then.get('hint_dropout') else []
    return [part for part in gone if part.startswith('hints.')]


def modules_of(parts: Sequence[str]) -> Iterator[str]:
    """Yields each added part's name, and those of the fusion's and adapter's modules for it."""
    for part in parts:
        name = part.removeprefix('hints.')
        yield from (part, f'fusion.projections.{name}', f'fusion.layers.{name}')
        if part == 'fusion':
            yield 'adapter.off_grid'


def check_settings(then: Mapping, now: Mapping, checkpoint: str, new: Sequence[str] = ()) -> None:
    """Compares the model config `now` with `then`, the one that the checkpoint was trained with.

    A different `type` is an error, since two types, such as Parallel and Sequential fusion, can
    have the same tensors. Any other change only warns, since the user has asked for it: by name at
    test time, or by starting a new run with `load_from`.
    """
    expected = (*(f'model.{part}.' for part in new), _HINT_ORDER) if new else ()
    changes = changes_between(then, now, 'model')
    changes = {key: change for key, change in changes.items() if not key.startswith(expected)}
    for key, change in changes.items():
        if key.endswith('.type') and key != 'model.reducer.type':  # a reducer has no weights
            raise UserError(
                f'{checkpoint} does not fit this model: {change}; '
                'use the config that it was trained with'
            )
    if changes:
        message = f'{checkpoint} was trained with other settings: {"; ".join(changes.values())}'
        warnings.warn(message, HopmmWarning, stacklevel=2)


def changes_between(
    then: Mapping, now: Mapping, where: str, also: Collection[str] = ()
) -> dict[str, str]:
    """Describes each key that differs. Harmless keys are skipped, except for those in `also`."""
    before, after = (dict(_flatten(cfg, where, _HARMLESS - set(also))) for cfg in (then, now))
    return {
        key: f'{key} was {before.get(key, "not set")} and is now {after.get(key, "not set")}'
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    }


def _flatten(cfg: Mapping, where: str, skipped: set[str]) -> Iterator[tuple[str, Any]]:
    if where == 'model.hints':
        yield _HINT_ORDER, [name for name in cfg if cfg[name] is not None]
    for key, value in cfg.items():
        path = f'{where}.{key}'.lstrip('.')
        if key == 'type':  # a name, a dotted path or the class itself
            yield path, getattr(value, '__name__', value).rpartition('.')[2]
        elif isinstance(value, Mapping):
            yield from _flatten(value, path, skipped)
        elif value is not None and key not in skipped:
            yield path, json.dumps(value, default=str, sort_keys=True)

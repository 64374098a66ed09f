"""Handles the KV cache across versions of transformers.

Late in transformers 5, a model's `past_key_values` became `cache`. In transformers 4, some caches
(Gemma 2's) cannot grow, and some are plain tuples.

Can be removed when hopmm requires a version with the new name.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from hopmm.errors import UserError
from hopmm.utils.compat.transformers_files import UPGRADE


def kv_cache_name(model_class: Any, config: Any) -> str:
    """What the model calls its KV cache, both as an argument and in its output."""
    is_fixed = getattr(config, 'cache_implementation', None) == 'hybrid'
    if is_fixed and transformers.__version__.startswith('4.'):
        raise UserError(f'{model_class.__name__} needs transformers 5: {UPGRADE}')
    arguments = inspect.signature(model_class.forward).parameters
    for name in ('past_key_values', 'cache'):
        if name in arguments:
            return name
    raise UserError(f'{model_class.__name__} has no KV cache, which generation needs')


def can_decode_statically(model_class: Any) -> bool:
    """Whether the static KV cache tracks its own position. Older ones need `cache_position`."""
    needs_position = 'cache_position' in inspect.signature(model_class.forward).parameters
    return not transformers.__version__.startswith('4.') and not needs_position


def can_select_rows(cache: Any) -> bool:
    """Whether rows can be selected. Some custom caches hold states that `reorder_cache` misses."""
    if isinstance(cache, tuple):  # transformers 4's, with each layer's (B, heads, T, D) states
        return all(isinstance(layer, tuple) and layer[0].ndim == 4 for layer in cache)
    return type(cache) is transformers.DynamicCache


def select_cache_rows(cache: Any, rows: Tensor) -> Any:
    if isinstance(cache, tuple):
        return tree_map_only(Tensor, lambda states: states[rows], cache)
    cache.reorder_cache(rows)
    return cache


def stack_caches(caches: Sequence[Any], lengths: Sequence[int]) -> Any:
    """Stacks KV caches of one row each, as if their prompts had been padded on the left.

    transformers has no function for this. The longest cache is modified in place, and so keeps its
    counters.
    """
    joined = caches[lengths.index(max(lengths))]
    for target, *layers in zip(joined.layers, *(cache.layers for cache in caches), strict=True):
        for name in ('keys', 'values'):  # (1, heads, T, D)
            if getattr(target, name, None) is not None:
                room, rows = getattr(target, name).shape[2], (getattr(x, name) for x in layers)
                setattr(
                    target, name, torch.cat([pad(x, (0, 0, room - x.shape[2], 0)) for x in rows])
                )
        for name in ('conv_states', 'recurrent_states'):  # of linear attention
            for key, state in getattr(target, name, {}).items():
                if state is not None:
                    getattr(target, name)[key] = torch.cat([getattr(x, name)[key] for x in layers])
    return joined

"""Late in transformers 5, a model's `past_key_values` became `cache`; and in transformers 4,
some caches (Gemma 2's) cannot grow, and some are plain tuples.

Can go when hopmm requires a version with the new name.
"""

import inspect
from typing import Any

import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hopmm.errors import UserError


def kv_cache_name(model_class: Any, config: Any) -> str:
    """What the model calls its KV cache, both as an argument and in its output."""
    is_fixed = getattr(config, 'cache_implementation', None) == 'hybrid'
    if is_fixed and transformers.__version__.startswith('4.'):
        raise UserError(f'{model_class.__name__} needs transformers 5: pip install -U transformers')
    arguments = inspect.signature(model_class.forward).parameters
    for name in ('past_key_values', 'cache'):
        if name in arguments:
            return name
    raise UserError(f'{model_class.__name__} has no KV cache, which generation needs')


def can_decode_statically(model_class: Any) -> bool:
    """Whether its static cache counts for itself. Older ones must be told where to write."""
    needs_telling = 'cache_position' in inspect.signature(model_class.forward).parameters
    return not transformers.__version__.startswith('4.') and not needs_telling


def can_select_rows(cache: Any) -> bool:
    """Some models' own caches hold states that `reorder_cache` misses."""
    if isinstance(cache, tuple):  # transformers 4's, with each layer's (B, heads, T, D) states
        return all(isinstance(layer, tuple) and layer[0].ndim == 4 for layer in cache)
    return type(cache) is transformers.DynamicCache


def select_cache_rows(cache: Any, rows: Tensor) -> Any:
    if isinstance(cache, tuple):
        return tree_map_only(Tensor, lambda states: states[rows], cache)
    cache.reorder_cache(rows)
    return cache

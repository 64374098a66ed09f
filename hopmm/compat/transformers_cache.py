"""Late in transformers 5, a model's `past_key_values` became `cache`; and in transformers 4,
some caches (Gemma 2's) cannot grow.

Can go when hopmm requires a version with the new name.
"""

import inspect
from typing import Any

import transformers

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

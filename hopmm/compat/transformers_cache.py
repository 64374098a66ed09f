"""Late in transformers 5, a model's `past_key_values` became `cache`.

Can go when hopmm requires a version with the new name.
"""

import inspect
from typing import Any

from hopmm.errors import UserError


def kv_cache_name(model_class: Any) -> str:
    """What the model calls its KV cache, both as an argument and in its output."""
    arguments = inspect.signature(model_class.forward).parameters
    for name in ('past_key_values', 'cache'):
        if name in arguments:
            return name
    raise UserError(f'{model_class.__name__} has no KV cache, which generation needs')

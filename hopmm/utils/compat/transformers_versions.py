"""What differs between transformers 4 and 5. It can go when hopmm requires version 5.

Each saves configs or tokenizers that the other misreads or cannot open. Late in version 5, a
model's `past_key_values` became `cache`. In version 4, some caches (Gemma 2's) cannot grow, and
some are plain tuples.
"""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from hopmm.errors import UserError

IS_VERSION_4 = transformers.__version__.startswith('4.')
_TIMM_DEFAULTS = {'in_chans': 3, 'out_indices': [1, 2, 3, 4]}
UPGRADE = 'pip install -U "transformers<5.28"'


def with_version_4_keys(config: Mapping) -> dict[str, Any]:
    """Returns a model's config with the old names of the keys that version 5 renamed, too.

    Otherwise version 4 would silently use its defaults, such as a `rope_theta` of 10000.
    """
    config = {k: with_version_4_keys(v) if _is_model(v) else v for k, v in config.items()}
    rope = dict(config.get('rope_parameters') or {})
    if 'rope_theta' in rope:
        config['rope_theta'] = rope.pop('rope_theta')
        if 'partial_rotary_factor' in rope:
            config['partial_rotary_factor'] = rope.pop('partial_rotary_factor')
        if rope not in ({}, {'rope_type': 'default'}):
            config['rope_scaling'] = rope
    if config.get('dtype'):
        config['torch_dtype'] = config['dtype']
    return config


def for_this_version(config: Mapping) -> dict[str, Any]:
    """Converts a model's config to the form that the installed transformers expects."""
    if not IS_VERSION_4:
        # Version 4 writes these defaults out, and 5 then looks for the backbone on the hub.
        has_defaults = config.get('backbone_kwargs') == _TIMM_DEFAULTS
        return {**config, 'backbone_kwargs': None} if has_defaults else dict(config)
    if not str(config.get('transformers_version')).startswith('5.'):
        return dict(config)
    config = with_version_4_keys(config)
    if any(isinstance(each, Mapping) for each in (config.get('rope_parameters') or {}).values()):
        raise UserError(f'its layers differ in their RoPE, as transformers 5 saves it: {UPGRADE}')
    backbone = config.get('backbone_config') or {}
    if backbone.get('model_type') == 'timm_backbone':
        config.update(backbone_config=None, backbone=backbone['backbone'], use_timm_backbone=True)
    elif backbone:
        config.update(backbone=None, use_timm_backbone=False, use_pretrained_backbone=False)
    return config


def rewrite_for_both_versions(folder: Path) -> None:
    """Rewrites a saved config and tokenizer config, so that both versions can read them."""
    if IS_VERSION_4:
        return
    changes = {'config.json': with_version_4_keys, 'tokenizer_config.json': _plain_tokenizer}
    for name, change in changes.items():
        if (path := folder / name).is_file():
            text = json.dumps(change(json.loads(path.read_bytes())), indent=2)
            path.write_text(text, encoding='utf-8')


def check_export(folder: Path, manifest: Mapping) -> None:
    """Raises if transformers 4 cannot read an export that transformers 5 wrote.

    An export whose manifest records no version was not rewritten for transformers 4.
    """
    config = folder / 'llm' / 'config.json'
    if not IS_VERSION_4 or not config.is_file():
        return
    llm = json.loads(config.read_bytes())
    if not str(version := llm.get('transformers_version')).startswith('5.'):
        return
    found = (
        f'{folder} was written with transformers {version}, and this is {transformers.__version__}'
    )
    if 'transformers' not in manifest:
        raise UserError(f'{found}; export it again with this hopmm, or run: {UPGRADE}')
    if llm.get('model_type') not in transformers.CONFIG_MAPPING:
        raise UserError(f'{found}, which has no {llm.get("model_type")}; run: {UPGRADE}')


def renaming_remedy(version: str | None) -> str | None:
    """Returns advice for mismatched tensor names, if another major version wrote them.

    Only random towers are affected, since pretrained tensors keep the names in their file.
    """
    if version is None or version[0] == transformers.__version__[0]:
        return None
    return f'it needs transformers {version}, which names the tensors of random towers differently'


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


def _plain_tokenizer(settings: dict[str, Any]) -> dict[str, Any]:
    """Names the generic tokenizer class, which loads tokenizer.json as it is in both versions."""
    if isinstance(settings.get('extra_special_tokens'), list):
        settings['additional_special_tokens'] = settings.pop('extra_special_tokens')
    if settings.get('backend') == 'tokenizers':
        settings['tokenizer_class'] = 'PreTrainedTokenizerFast'
        settings.setdefault('model_input_names', ['input_ids', 'attention_mask'])
    return settings


def _is_model(value: Any) -> bool:
    return isinstance(value, Mapping) and 'model_type' in value


def settle_video_processor(videos: Any) -> None:
    """Keeps the resolution of Qwen's videos as it is, where transformers warns of a new default."""
    if getattr(videos, 'cap_pixels_per_frame', False) is None:
        videos.cap_pixels_per_frame = False

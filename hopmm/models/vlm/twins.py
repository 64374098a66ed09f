"""A base's twins with random weights: a tiny one of any family, and one that needs no download."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import transformers

from hopmm.models.families import family_of
from hopmm.models.llms.templates import build_byte_tokenizer

_WIDTH, _LAYERS = 64, 3
_AT_MOST = dict(
    intermediate_size=128,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=32,
    num_experts=4,
    num_local_experts=4,
    n_routed_experts=4,
    num_experts_per_tok=2,
    top_k_experts=2,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    hidden_size_per_layer_input=16,
    projector_hidden_size=128,
)
_QWEN3_VL_TOWER = dict(
    hidden_size=1024,
    depth=24,
    num_heads=16,
    intermediate_size=4096,
    deepstack_visual_indexes=[5, 11, 17],
)
_QWEN3_VL_TEXT = dict(
    hidden_size=2048,
    num_hidden_layers=28,
    num_attention_heads=16,
    intermediate_size=6144,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
    max_position_embeddings=262144,
    tie_word_embeddings=True,
)
_CHAT_ML = (
    '{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}'
    "{{ part.text if part.type == 'text' else "
    "'<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    '{% endfor %}<|im_end|>\n{% endfor %}'
    '{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}'
)


def stand_in_processor() -> Any:
    """Builds Qwen3-VL's processor with a byte tokenizer, which needs no download."""
    tokenizer = build_byte_tokenizer()
    tokenizer.add_tokens(['<|image_pad|>', '<|video_pad|>'], special_tokens=True)
    images = transformers.Qwen2VLImageProcessor(
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        size=dict(shortest_edge=256**2, longest_edge=4096**2),
    )
    videos = transformers.Qwen3VLVideoProcessor(
        size=dict(shortest_edge=64**2, longest_edge=24 * 1024**2)
    )
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_CHAT_ML)


def stand_in_architecture() -> dict[str, Any]:
    """The config of Qwen3-VL-2B, for `stand_in_processor`."""
    ids = stand_in_processor().tokenizer.get_added_vocab()
    names = dict(image='image_pad', video='video_pad', vision_start='vision_start')
    config = transformers.Qwen3VLConfig(
        vision_config=dict(_QWEN3_VL_TOWER, out_hidden_size=_QWEN3_VL_TEXT['hidden_size']),
        text_config=dict(_QWEN3_VL_TEXT),
        tie_word_embeddings=True,
        **{f'{key}_token_id': ids[f'<|{name}|>'] for key, name in names.items()},
    )
    return config.to_dict()


def shrink_architecture(architecture: Mapping, vocab_size: int | None = None) -> dict[str, Any]:
    """A VLM's config with a few narrow layers. Its patches, tiles and RoPE stay as they are."""
    config = _capped(deepcopy(dict(architecture)))
    config.pop('_name_or_path', None)
    if (text := config.get('text_config')) and {'num_hidden_layers', 'hidden_size'} <= text.keys():
        _shrink_text(text)
        text['vocab_size'] = vocab_size or text['vocab_size']
        if vision := config.get('vision_config'):
            _shrink_vision(vision, text['hidden_size'])
    if isinstance(layers := config.get('vision_feature_layer'), list):
        config['vision_feature_layer'] = [-1 - n % _LAYERS for n in range(len(layers))]
    return family_of(config['model_type']).shrink(config)


def _capped(config: dict[str, Any]) -> dict[str, Any]:
    for key, value in config.items():
        if isinstance(value, dict):
            _capped(value)
        elif key in _AT_MOST and isinstance(value, int):
            config[key] = min(value, _AT_MOST[key])
    return config


def _shrink_text(text: dict[str, Any]) -> None:
    # The heads keep their width, on which RoPE's settings depend.
    head = text.get('head_dim') or text['hidden_size'] // text['num_attention_heads']
    width = _WIDTH if text.get('head_dim') else 2 * head
    text.update(hidden_size=width, num_attention_heads=2, num_key_value_heads=1)
    depth = text['num_hidden_layers']
    kinds = text.get('layer_types') or [None] * depth
    # One layer of each kind, then the first few, in their order.
    kept = sorted({*map(kinds.index, kinds), *range(min(_LAYERS, depth))})
    for key, value in text.items():
        if isinstance(value, list) and len(value) == depth and not key.endswith('token_id'):
            text[key] = [value[layer] for layer in kept]
    if overrides := text.get('per_layer_config'):
        by_layer = {int(layer): settings for layer, settings in overrides.items()}
        text['per_layer_config'] = {
            str(n): by_layer[k] for n, k in enumerate(kept) if k in by_layer
        }
    _replace(text, num_hidden_layers=len(kept), num_kv_shared_layers=0)


def _shrink_vision(vision: dict[str, Any], text_width: int) -> None:
    deepstack = list(range(min(len(vision.get('deepstack_visual_indexes') or ()), _LAYERS - 1)))
    _replace(
        vision,
        # Qwen2-VL calls its width embed_dim, and its merger's output hidden_size.
        hidden_size=text_width if 'embed_dim' in vision else _WIDTH,
        embed_dim=_WIDTH,
        out_hidden_size=text_width,
        head_dim=_WIDTH // 2,
        **dict.fromkeys(('num_hidden_layers', 'depth'), _LAYERS),
        **dict.fromkeys(('num_attention_heads', 'num_key_value_heads', 'num_heads'), 2),
        deepstack_visual_indexes=deepstack,
        fullatt_block_indexes=[_LAYERS - 1],
    )


def _replace(config: dict[str, Any], **values: Any) -> None:
    """Sets those keys that the config has."""
    config.update({key: value for key, value in values.items() if key in config})

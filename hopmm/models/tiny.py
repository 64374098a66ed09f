"""Shrinks a model's config to a few random layers of the same classes, with no download."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mmengine.registry import Registry

from hopmm import models
from hopmm.config.components import resolve
from hopmm.registry import ADAPTERS, HINTS, LLMS, MODELS

_LAYERS = dict(num_hidden_layers=2, num_attention_heads=2)
_TOWER = dict(_LAYERS, hidden_size=64, intermediate_size=128, image_size=64, patch_size=8)
_DETR = dict(
    use_timm_backbone=False,
    backbone=None,
    backbone_config=dict(
        model_type='resnet',
        embedding_size=8,
        hidden_sizes=[8, 8, 16, 16],
        depths=[1, 1, 1, 1],
        layer_type='basic',
        out_features=['stage3'],
    ),
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=32,
    decoder_ffn_dim=32,
    num_labels=8,
    init_std=0.2,  # at the usual 0.02, random queries hardly depend on the frame
)
_MASK2FORMER = dict(
    backbone_config=dict(
        model_type='swin',
        embed_dim=8,
        depths=[1, 1, 1, 1],
        num_heads=[1, 1, 2, 2],
        window_size=2,
        out_features=['stage1', 'stage2', 'stage3', 'stage4'],
    ),
    feature_size=32,
    mask_feature_size=32,
    hidden_dim=32,
    encoder_feedforward_dim=32,
    dim_feedforward=32,
    encoder_layers=1,
    decoder_layers=2,
    num_attention_heads=2,
    num_labels=8,
)
_LLAMA = dict(
    _LAYERS,
    model_type='llama',
    hidden_size=48,
    intermediate_size=96,
    vocab_size=320,
    max_position_embeddings=4096,
    initializer_range=0.1,
)

_OVERRIDES: dict[type, dict[str, Any]] = {
    models.CLIPEncoder: dict(architecture=_TOWER),
    models.SigLIPEncoder: dict(architecture=_TOWER),
    models.DINOv2Affinity: dict(
        architecture=dict(_LAYERS, hidden_size=24, image_size=70, patch_size=7), image_size=70
    ),
    models.DETRSemantic: dict(architecture=_DETR, image_size=(64, 128)),
    models.Mask2FormerSemantic: dict(architecture=_MASK2FORMER, image_size=(64, 128)),
    models.MLPAdapter: dict(),
    models.PixelShuffleAdapter: dict(scale_factor=4),
    # Random embeddings have nothing to keep, and frozen they would cap the logits.
    models.HFCausalLM: dict(architecture=_LLAMA, tokenizer=None, freeze_embeddings=False),
}


def shrink(model_cfg: Mapping) -> dict[str, Any]:
    """The tiny twin of a `HoP` config. Parts that hopmm does not know stay as they are."""
    tiny = deepcopy(dict(model_cfg))
    for key, registry in (('encoder', MODELS), ('adapter', ADAPTERS), ('llm', LLMS)):
        tiny[key] = _shrink_part(registry, tiny.get(key), f'model.{key}')
    for name, hint in (tiny.get('hints') or {}).items():
        if hint is not None:
            tiny['hints'][name] = _shrink_part(HINTS, hint, f'model.hints.{name}')
    return tiny


def _shrink_part(registry: Registry, cfg: Any, where: str) -> dict[str, Any]:
    part = resolve(registry, cfg, where)
    for known in part.__mro__:
        if known in _OVERRIDES:
            return {**cfg, 'pretrained': None, **deepcopy(_OVERRIDES[known])}
    return dict(cfg)

"""Shrinks a model's config to a few random layers of the same classes. No weights are read."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from hopmm import models
from hopmm.config.catalog import list_models
from hopmm.config.components import resolve
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.models import stored_qwen3_vl
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.models.pretrained.hub import QWEN3_VL, read_config
from hopmm.models.sources.scene_words import finding_sources
from hopmm.models.vlm.base import Base, model_class_of, require_recent_transformers
from hopmm.models.vlm.twins import shrink_architecture, stand_in_architecture
from hopmm.registry import ADAPTERS, HINTS, LLMS, MODELS, SOURCES

_REGISTRIES = {'encoder': MODELS, 'teacher': HINTS, 'adapter': ADAPTERS, 'llm': LLMS}
_WIDTH = 64  # of every tiny encoder
_BYTE_VOCABULARY = 320
_LAYERS = dict(num_hidden_layers=2, num_attention_heads=2)
_TOWER = dict(_LAYERS, hidden_size=_WIDTH, intermediate_size=128, image_size=64, patch_size=8)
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
_SWIN = dict(model_type='swin', embed_dim=8, depths=[1] * 4, num_heads=[1, 1, 2, 2], window_size=2)
_MASK2FORMER = dict(
    backbone_config=dict(_SWIN, out_features=['stage1', 'stage2', 'stage3', 'stage4']),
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
_TEXT_TOWER = dict(_LAYERS, hidden_size=16, intermediate_size=32, vocab_size=1100)
_GROUNDING_DINO = dict(
    {key: value for key, value in _DETR.items() if key.startswith(('d_', 'encoder', 'decoder'))},
    backbone_config=dict(_SWIN, out_features=['stage2', 'stage3', 'stage4']),
    text_config=dict(_TEXT_TOWER, model_type='bert'),
    decoder_layers=2,
    num_queries=64,
)
_DINOV2 = dict(_LAYERS, hidden_size=24, image_size=70, patch_size=7)
_QWEN3_VL_TOWER = dict(
    depth=3,
    num_heads=2,
    hidden_size=_WIDTH,
    intermediate_size=128,
    num_position_embeddings=64,
    deepstack_visual_indexes=[0, 1],
)
_VIT = dict(
    type='VisionTransformer',
    arch=dict(embed_dims=_WIDTH, num_layers=2, num_heads=2, feedforward_channels=128),
    img_size=64,
    patch_size=8,
)
_DECODER = dict(type='AffinityDecoder', width=16, num_layers=1, num_heads=2)
_LLAMA = dict(
    _LAYERS,
    model_type='llama',
    hidden_size=48,
    intermediate_size=96,
    vocab_size=_BYTE_VOCABULARY,
    max_position_embeddings=4096,
    initializer_range=0.1,
)
_QWEN3_VL = dict(
    _LLAMA,
    model_type='qwen3_vl_text',
    num_key_value_heads=1,
    head_dim=12,
    rope_parameters=dict(rope_type='default', rope_theta=100, mrope_section=[2, 2, 2]),
)
# A random model has no real labels and only low scores, so nothing is filtered.
_ANY_FINDINGS = dict(names=None, labels=None, classes=None, min_score=0)


def _tiny_source(architecture: dict, model_type: str, processor: str) -> dict[str, Any]:
    size = dict(shortest_edge=64, longest_edge=128)
    return dict(
        _ANY_FINDINGS,
        architecture=dict(architecture, model_type=model_type),
        processor=dict(image_processor_type=processor, size=size),
    )


_OVERRIDES: dict[type, dict[str, Any]] = {
    models.CLIPEncoder: dict(architecture=_TOWER),
    models.SigLIPEncoder: dict(architecture=_TOWER),
    models.DINOv2Encoder: dict(architecture=dict(_DINOV2, hidden_size=_WIDTH), image_size=56),
    models.MMPretrainEncoder: dict(architecture=_VIT, image_size=64),
    stored_qwen3_vl.Qwen3VLEncoder: dict(
        architecture=_QWEN3_VL_TOWER, min_pixels=1024, max_pixels=16384
    ),
    models.DINOv2Affinity: dict(architecture=_DINOV2, image_size=70),
    models.MMPretrainAffinity: dict(architecture=_VIT, image_size=64),
    models.DETRSemantic: dict(architecture=_DETR, image_size=(64, 128)),
    models.DETRWords: dict(architecture=_DETR, image_size=(64, 128), names=None, min_confidence=0),
    models.Mask2FormerSemantic: dict(architecture=_MASK2FORMER, image_size=(64, 128)),
    models.GroundingDINOSemantic: dict(architecture=_GROUNDING_DINO, image_size=(128, 128)),
    models.OpenMMLabSemantic: dict(image_size=(192, 256)),  # its config sets its layers
    models.HFDetector: _tiny_source(_DETR, 'detr', 'DetrImageProcessor'),
    models.HFSegmenter: _tiny_source(_MASK2FORMER, 'mask2former', 'Mask2FormerImageProcessor'),
    models.GroundingDINODetector: dict(architecture=_GROUNDING_DINO, image_size=(128, 128)),
    models.MMDetDetector: _ANY_FINDINGS,  # as with OpenMMLabSemantic, the layers stay
    models.MMSegSegmenter: _ANY_FINDINGS,
    models.CLIPQuestion: dict(architecture=_TEXT_TOWER),
    models.MLPAdapter: dict(),
    stored_qwen3_vl.PatchMergerAdapter: dict(),
    models.PixelShuffleAdapter: dict(scale_factor=4),
    # Random embeddings are not worth freezing, and frozen ones would limit the logits' range.
    models.HFCausalLM: dict(architecture=_LLAMA, tokenizer=None, freeze_embeddings=False),
    stored_qwen3_vl.Qwen3VLLM: dict(
        architecture=_QWEN3_VL, tokenizer=None, freeze_embeddings=False
    ),
}


def shrink(model_cfg: Mapping) -> dict[str, Any]:
    """Shrinks a model's config to a tiny random model of the same classes, for tests.

    Parts that hopmm does not know, such as a plugin's, stay as they are.

    Args:
        model_cfg: The `model` of a config. It is not modified.

    Returns:
        The tiny model's config.
    """
    return _shrink_heads(rewrite_parts(model_cfg, _shrink_part))


def rewrite_parts(model_cfg: Mapping, rewrite: Callable[[type, dict], dict]) -> dict[str, Any]:
    """Copies a config, with `rewrite(class, config)` applied to each of its parts.

    The parts are the encoder, the hints, their sources, the adapter and the LLM. A `base` stands
    for its three parts, and is rewritten as `rewrite(Base, dict(pretrained=...))`.
    """
    model = deepcopy(dict(model_cfg))
    if 'encoder' in model.get('backbone', ()):  # a segmentation stage
        model['backbone'] = rewrite_parts(model['backbone'], rewrite)
    if model.get('base') is not None:
        model['base'] = rewrite(Base, {'pretrained': model['base']})['pretrained']
    for key, registry in _REGISTRIES.items():
        if model.get(key) is not None and model.get('base') is None:
            model[key] = rewrite(resolve(registry, model[key], f'model.{key}'), dict(model[key]))
    for name, hint in (model.get('hints') or {}).items():
        if hint is None:
            continue
        where = f'model.hints.{name}'
        for key, source in finding_sources(hint).items():
            source, inner = dict(source), f'{where}.sources.{key}'
            if encoder := source.get('encoder'):
                kind = resolve(MODELS, encoder, f'{inner}.encoder')
                source['encoder'] = rewrite(kind, dict(encoder))
            hint['sources'][key] = rewrite(resolve(SOURCES, source, inner), source)
        model['hints'][name] = rewrite(resolve(HINTS, hint, where), dict(hint))
    return model


def base_without_weights(base: str | Mapping) -> str | Mapping:
    """Replaces the shipped configs' base with its architecture, so that it needs no download."""
    require_recent_transformers()
    return {'architecture': stand_in_architecture()} if base == QWEN3_VL else base


def stage_model(pretrained: str) -> dict[str, Any]:
    """Returns the model of the shipped config that is named like the work folder `pretrained`."""
    name = Path(pretrained).name
    if name not in list_models(name):
        raise UserError(f'{pretrained}: no such checkpoint, and no config is named {name}')
    return load_config(name).model


def _shrink_part(part: type, cfg: dict) -> dict[str, Any]:
    if issubclass(part, Base | models.VLMEncoder):
        return {**cfg, 'pretrained': _shrink_base(cfg['pretrained'])}
    if issubclass(part, models.DistilledAffinity | models.HeadSemantic):
        return _shrink_head_hint(cfg)
    if issubclass(part, models.HeadSegmenter):
        has_head = cfg.get('pretrained') or cfg.get('architecture')  # else training makes one
        return _shrink_head_hint(cfg | _ANY_FINDINGS) if has_head else cfg
    if cfg.get('pool_to'):
        cfg['pool_to'] = 4
    for known in part.__mro__:
        if known in _OVERRIDES:
            return {**cfg, 'pretrained': None, **deepcopy(_OVERRIDES[known])}
    return cfg


def _shrink_base(base: str | Mapping) -> dict[str, Any]:
    """Shrinks a base. If hopmm does not ship it, this reads its config and keeps its processor."""
    twin = base_without_weights(base)
    if not isinstance(twin, Mapping):
        config = read_config(str(twin))
        model_class_of(config, str(twin))
        twin = {'architecture': config.to_dict(), 'tokenizer': str(twin)}
    vocab_size = None if twin.get('tokenizer') else _BYTE_VOCABULARY
    return {**twin, 'architecture': shrink_architecture(twin['architecture'], vocab_size)}


def _shrink_head_hint(cfg: dict) -> dict[str, Any]:
    source, stage = cfg.get('pretrained'), cfg.get('architecture')
    if source and Path(source).exists():
        meta = Checkpoint.open(source).meta
        if meta.get('encoder', {}).get('weights') == 'random':  # a tiny stage's own result
            return cfg
        stage = meta['config']['model']
    stage = _shrink_heads(deepcopy(dict(stage or stage_model(str(source)))))
    heads = {key: stage[key] for key in ('decoder', 'neck', 'decode_head') if key in stage}
    return {**cfg, 'pretrained': None, 'architecture': {**heads, 'out_width': 24}}


def _shrink_heads(model: dict) -> dict[str, Any]:
    """Shrinks Efficient HoP's heads, if `model` is the model of one of their training stages."""
    if 'decoder' in model:
        model['decoder'] = dict(_DECODER)
    if (head := model.get('decode_head')) and 'neck' not in model:
        head['in_channels'] = _WIDTH
    elif head:
        model['neck'].update(in_channels=_WIDTH, narrow_to=None)
        head['pixel_decoder']['encoder']['num_layers'] = 1
        head['transformer_decoder']['num_layers'] = 1
        head['train_cfg']['num_points'] = 256
    return model

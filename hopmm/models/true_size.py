"""Rewrites the parts of a config, to full size with random weights and no download."""

import inspect
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hopmm import models
from hopmm.config.catalog import list_models
from hopmm.config.components import build, resolve
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.models.pretrained.hub import QWEN3_VL
from hopmm.models.sources.scene_words import finding_sources
from hopmm.models.vlm.base import Base, require_recent_transformers
from hopmm.models.vlm.twins import stand_in_architecture
from hopmm.registry import ADAPTERS, HINTS, LLMS, MODELS, SOURCES

_KINDS = {
    'encoder': models.Encoder,
    'hint': models.Hint,
    'adapter': models.Adapter,
    'llm': models.LLM,
}
_REGISTRIES = {'encoder': MODELS, 'teacher': HINTS, 'adapter': ADAPTERS, 'llm': LLMS}


def without_weights(model_cfg: Mapping) -> dict[str, Any]:
    """Replaces pretrained weights with random ones, in the parts whose architecture hopmm ships."""
    return rewrite_parts(model_cfg, _without_weights)


@cache
def shipped_architectures() -> dict[str, dict[str, dict]]:
    """Maps a hub name and a kind of part to the config keys that replace `pretrained`."""
    return json.loads(Path(__file__).with_name('architectures.json').read_bytes())


def base_without_weights(base: str | Mapping) -> str | Mapping:
    """Replaces a base's name with its architecture, if hopmm ships that architecture."""
    if base != QWEN3_VL:
        return base
    require_recent_transformers()
    vision, text = (
        shipped_architectures()[QWEN3_VL][k]['architecture'] for k in ('encoder', 'llm')
    )
    return {'architecture': stand_in_architecture(vision, text)}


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
                source['encoder'] = rewrite(
                    resolve(MODELS, encoder, f'{inner}.encoder'), dict(encoder)
                )
            hint['sources'][key] = rewrite(resolve(SOURCES, source, inner), source)
        model['hints'][name] = rewrite(resolve(HINTS, hint, where), dict(hint))
    return model


def stage_model(pretrained: str) -> dict[str, Any]:
    """Returns the model of the shipped config that is named like the work folder `pretrained`."""
    name = Path(pretrained).name
    if name not in list_models(name):
        raise UserError(f'{pretrained}: no such checkpoint, and no config is named {name}')
    return load_config(name).model


def _without_weights(part: type, cfg: dict) -> dict:
    if issubclass(part, Base | models.VLMEncoder):
        return {**cfg, 'pretrained': base_without_weights(cfg['pretrained'])}
    default = inspect.signature(part).parameters.get('pretrained')
    source = cfg.get('pretrained', default and default.default)
    is_head = issubclass(
        part, models.DistilledAffinity | models.HeadSemantic | models.HeadSegmenter
    )
    if is_head and source and not Path(source).exists():
        return {**cfg, 'pretrained': None, 'architecture': _head_architecture(source)}
    shipped = shipped_architectures().get(source or '', {})
    for kind, base in _KINDS.items():
        if issubclass(part, base) and kind in shipped:
            return {**shipped[kind], **cfg, 'pretrained': None}
    if issubclass(part, models.FindingSource) and 'hint' in shipped:  # the same teacher
        return _source_without_weights(
            cfg, shipped['hint']['architecture'], shipped.get('findings')
        )
    return cfg


def _source_without_weights(cfg: dict, architecture: dict, kinds: dict | None) -> dict:
    """Rewrites a finding source. `kinds` has the model and processor types, if it needs them."""
    if kinds is not None:
        architecture = {**architecture, 'model_type': kinds['model_type']}
        cfg = {**cfg, 'processor': {**kinds['processor'], **(cfg.get('processor') or {})}}
    return {'architecture': architecture, **cfg, 'pretrained': None}


def _head_architecture(work_dir: str) -> dict:
    stage = stage_model(work_dir)
    if 'decoder' not in stage:
        return stage
    with torch.device('meta'):
        out_width = build(MODELS, without_weights(stage), 'model').decoder.out_width
    return {'decoder': stage['decoder'], 'out_width': out_width}

"""Rewrites the parts in a model's config, for `tiny` and `true_size`."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from hopmm.config.catalog import list_models
from hopmm.config.components import resolve
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.models.sources.scene_words import SceneWords, named_sources
from hopmm.models.vlm import Base
from hopmm.registry import ADAPTERS, HINTS, LLMS, MODELS, SOURCES

_REGISTRIES = {'encoder': MODELS, 'teacher': HINTS, 'adapter': ADAPTERS, 'llm': LLMS}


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


def finding_sources(hint: Mapping) -> dict[str, Mapping]:
    """Returns the source configs of a `SceneWords` config by name, or `{}` for another hint."""
    is_scene = 'sources' in hint and issubclass(resolve(HINTS, hint, 'model.hints'), SceneWords)
    return named_sources(hint['sources']) if is_scene else {}


def stage_model(pretrained: str) -> dict[str, Any]:
    """Returns the model of the shipped config that is named like the work folder `pretrained`."""
    name = Path(pretrained).name
    if name not in list_models(name):
        raise UserError(f'{pretrained}: no such checkpoint, and no config is named {name}')
    return load_config(name).model

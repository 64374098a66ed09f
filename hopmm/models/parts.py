"""Rewrites the parts in a model's config, for its twins: `tiny` and `true_size`."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from hopmm.config.catalog import list_models
from hopmm.config.components import resolve
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.registry import ADAPTERS, HINTS, LLMS, MODELS

_PLACES = {'encoder': MODELS, 'teacher': HINTS, 'adapter': ADAPTERS, 'llm': LLMS}


def rewrite_parts(model_cfg: Mapping, rewrite: Callable[[type, dict], dict]) -> dict[str, Any]:
    """A copy, with `rewrite(class, config)` for the encoder, each hint, the adapter and the LLM."""
    model = deepcopy(dict(model_cfg))
    if 'encoder' in model.get('backbone', ()):  # a segmentation stage
        model['backbone'] = rewrite_parts(model['backbone'], rewrite)
    for key, registry in _PLACES.items():
        if key in model:
            model[key] = rewrite(resolve(registry, model[key], f'model.{key}'), dict(model[key]))
    for name, hint in (model.get('hints') or {}).items():
        if hint is not None:
            model['hints'][name] = rewrite(resolve(HINTS, hint, f'model.hints.{name}'), dict(hint))
    return model


def stage_model(pretrained: str) -> dict[str, Any]:
    """The model of the config that trains into the work folder `pretrained`, and is named as it."""
    name = Path(pretrained).name
    if name not in list_models(name):
        raise UserError(f'{pretrained}: no such checkpoint, and no config is named {name}')
    return load_config(name).model

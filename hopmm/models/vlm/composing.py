"""Expands a model's `base` into the configs of its three parts."""

from collections.abc import Mapping
from typing import Any

from hopmm.config.components import resolve
from hopmm.errors import UserError
from hopmm.models.vlm.base import Base
from hopmm.models.vlm.llm import VLMLanguageModel
from hopmm.models.vlm.vision import VLMAdapter, VLMEncoder
from hopmm.registry import ADAPTERS, LLMS, MODELS

PARTS = {
    'encoder': (MODELS, VLMEncoder),
    'adapter': (ADAPTERS, VLMAdapter),
    'llm': (LLMS, VLMLanguageModel),
}


def with_base(
    parts: Mapping[str, Mapping | None],
    base: str | Mapping | None,
    processor: Mapping | None,
    fusion: Mapping | None,
    reducer: Mapping | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the encoder's, adapter's and LLM's configs, and their shared injected arguments."""
    if base is None:
        if processor is not None:
            raise UserError('model.processor goes with model.base, which is not set')
        if missing := [key for key, cfg in parts.items() if cfg is None]:
            raise UserError(f'model needs a `base`, or else its `{missing[0]}`: see docs/models.md')
        return dict(parts), {}
    if reducer is not None:
        raise UserError(
            "model.reducer does not go with model.base, which counts a frame's tokens itself; "
            'lower the resolution with model.processor'
        )
    configs = part_configs(parts)
    try:
        return configs, {'pretrained': Base(base, processor, is_fused=fusion is not None)}
    except UserError as error:
        if str(error).startswith('model.'):
            raise
        raise type(error)(f'model.base: {error}') from error


def part_configs(model_cfg: Mapping) -> dict[str, dict[str, Any]]:
    """Returns the three parts' configs for a model with a `base`, each with its `type`."""
    configs = {}
    for key, (registry, kind) in PARTS.items():
        if not isinstance(cfg := model_cfg.get(key) or {}, Mapping):
            raise UserError(f'model.{key} must be a dict, not {cfg!r}')
        configs[key] = {'type': kind.__name__, **cfg}
        if not issubclass(part := resolve(registry, configs[key], f'model.{key}'), kind):
            raise UserError(
                f'model.base stands for the encoder, the adapter and the LLM, and model.{key} is '
                f'a {part.__name__}; start from the config `custom`, or also set '
                'model.encoder=None model.adapter=None model.llm=None'
            )
    return configs

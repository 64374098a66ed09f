"""Interprets `HoP`'s arguments: its `base`, and how its LLM labels frames and reads clips."""

from collections.abc import Mapping
from typing import Any

from hopmm.config.components import build, resolve, settings_of
from hopmm.errors import UserError, require_positive_int
from hopmm.media import VideoSampling
from hopmm.models.llms import LLM
from hopmm.models.llms.prompt import TextEncoder
from hopmm.models.vlm.base import Base
from hopmm.models.vlm.llm import VLMLanguageModel
from hopmm.models.vlm.marker import Marker, clips_of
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


def build_llm(cfg: Mapping | None, frame_label: str | None, **injected: Any) -> LLM:
    labelled = {'frame_label': frame_label} if frame_label else {}
    llm = build(LLMS, cfg, 'model.llm', LLM, **injected, **labelled)
    if labelled.keys() - settings_of(llm).keys():
        raise UserError(f'model.frame_label: {type(llm).__name__} takes no frame_label')
    return llm


def read_clips_as(
    llm: Any,
    marker: Marker,
    frame_label: str | None,
    video: Mapping | None,
    video_input: bool | None,
    max_visual_tokens: int | None,
) -> VideoSampling:
    """Applies those of `HoP`'s arguments, for which the marker has the defaults."""
    if isinstance(prompts := getattr(llm, 'prompts', None), TextEncoder):
        prompts.has_default_labels = frame_label is None and marker.frame_label is None
    if not isinstance(video_input, bool | None):
        raise UserError(f'model.video_input must be True or False, not {video_input!r}')
    if max_visual_tokens not in (None, 0):
        require_positive_int('model.max_visual_tokens', max_visual_tokens)
    if (clips := clips_of(llm)) is None:
        if video_input or max_visual_tokens:
            raise UserError('model.video_input and model.max_visual_tokens go with a model.base')
        return VideoSampling.from_config(video or marker.video)
    if marker.video_sizes:
        clips.restore_video_sizes(marker.video_sizes)
    clips.has_template = bool(frame_label)
    clips.video_input = marker.video_input if video_input is None else video_input
    budget = marker.max_visual_tokens if max_visual_tokens is None else max_visual_tokens
    clips.max_visual_tokens = budget
    return clips.sampling(video or marker.video)

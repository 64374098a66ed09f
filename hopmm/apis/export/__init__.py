"""Exports a model as a self-contained folder."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from hopmm.apis.export.drafts import check_new_folder
from hopmm.apis.export.native import write_checked
from hopmm.apis.export.plain import write_plain_checked
from hopmm.apis.model_loading import load_model
from hopmm.errors import UserError
from hopmm.models.checkpoints.folder import read_trained_on
from hopmm.models.vlm.marker import clips_of
from hopmm.structures import Frame, Sample
from hopmm.utils.files import locked_output

_TOLERANCE = {'fp32': 1e-3, 'bf16': 5e-2}  # merging a LoRA changes the order of the roundings


@torch.no_grad()
def export(
    model: Any,
    out: str | os.PathLike,
    weights: str | os.PathLike | None = None,
    dtype: str = 'fp32',
    device: str = 'cpu',
    fields: Mapping[str, Any] | None = None,
    format: str = 'hopmm',
    without_hints: Sequence[str] = (),
) -> float:
    """Writes a model as a self-contained folder, as `hopmm export` does.

    The export is reloaded and run on a synthetic sample. The folder appears only if its logits
    match those of the source model.

    Args:
        model: A config name, config, checkpoint, export or VLM, as for `HoPInferencer`.
        out: The folder to write. It must be new or empty.
        weights: A checkpoint to load, if `model` is a config.
        dtype: The dtype of the LLM's weights: `fp32`, which is lossless, or `bf16`.
        device: The device on which the model is loaded and checked.
        fields: Extra columns for the synthetic sample, if a hint needs them.
        format: `hopmm` works for any model. `transformers` writes a plain VLM that loads without
            hopmm, and needs a model without a fusion.
        without_hints: The names of hints to leave out, of a model trained with `hint_dropout`.

    Returns:
        The norm of the difference between the two models' logits, relative to the source's.

    Examples:
        >>> from hopmm.apis.export import export
        >>> export('work_dirs/hop', 'exports/hop') < 1e-3
        True
    """
    if dtype not in _TOLERANCE:
        raise UserError(f"dtype must be 'fp32' or 'bf16', not {dtype!r}")
    if format not in ('hopmm', 'transformers'):
        raise UserError(f"format must be 'hopmm' or 'transformers', not {format!r}")
    with locked_output(Path(out)):
        check_new_folder(Path(out))
        *held, config = load_model(model, weights, device, dtype, without_hints=without_hints)
        fields = {**held[0].example_fields, **(fields or {})}
        if format == 'transformers':
            samples, source = _plain_samples(held[0], fields), _as_arguments(model, weights)
            trained_on = read_trained_on(held[0], config.get('load_from'))
            return write_plain_checked(held, Path(out), samples, device, dtype, source, trained_on)
        sample = _synthetic_sample((20, 20), fields)
        return write_checked(held, config, Path(out), sample, device, _TOLERANCE[dtype], dtype)


def _as_arguments(model: Any, weights: str | os.PathLike | None) -> str:
    """Spells the arguments with which `HoPInferencer` opens the same model."""
    if isinstance(model, Config):
        model, weights = model.filename or 'CONFIG', weights or model.get('load_from')
    return ', '.join(repr(os.fspath(each)) for each in (model, weights) if each)


def _plain_samples(model: Any, fields: Mapping[str, Any]) -> list[Sample]:
    """Builds two images, one so large that a limit on the resolution shows, and a video."""
    prompts = getattr(model.llm, 'prompts', None)
    images, video = _synthetic_sample((20, 80), fields), _synthetic_sample((20, 20), fields)
    if getattr(prompts, 'labels', None):
        return [images]
    images = replace(images, frames=[Frame(frame.pixels) for frame in images.frames])
    clips = clips_of(model.llm)
    return [images, video] if clips and clips.is_video(video) else [images]


def _synthetic_sample(scales: Sequence[int], fields: Mapping[str, Any]) -> Sample:
    """Builds a sample whose frames are 16 x 9 grids of random colours, `scale` pixels a cell."""
    noise = np.random.default_rng(0).integers(0, 256, (len(scales), 9, 16, 3), np.uint8)
    frames = [
        Frame(noise[time].repeat(scale, axis=0).repeat(scale, axis=1), time, 'front')
        for time, scale in enumerate(scales)
    ]
    return Sample('Is it safe?', frames, ['Yes, it is.'], [('Stop?', 'No.')], fields)

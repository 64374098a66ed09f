import gc
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from hopmm.apis.inferencer import load_model
from hopmm.apis.plain_export import write_plain_checked
from hopmm.errors import UserError, first_line
from hopmm.files import atomic_path
from hopmm.locks import locked_output
from hopmm.models.exporting import write_export
from hopmm.models.remote.llm import why_not_remote
from hopmm.models.remote.probe import Probe
from hopmm.structures import Frame, Sample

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
) -> float:
    """Writes the folder `out`, but only if it loads and gives the source's logits.

    Args:
        model, weights: As for `HoPInferencer`.
        dtype: Of the LLM's weights: `fp32`, which loses nothing, or `bf16`.
        fields: For the check's sample, if a hint needs them.
        format: `hopmm`, for any model; or `transformers`, for one without a fusion, which then
            opens with no hopmm.

    Returns:
        The norm of the logits' difference, as a share of their own.
    """
    if dtype not in _TOLERANCE:
        raise UserError(f"dtype must be 'fp32' or 'bf16', not {dtype!r}")
    if format not in ('hopmm', 'transformers'):
        raise UserError(f"format must be 'hopmm' or 'transformers', not {format!r}")
    with locked_output(Path(out)):
        check_new_folder(Path(out))
        *held, config = load_model(model, weights, device, dtype)
        fields = {**held[0].example_fields, **(fields or {})}
        if format == 'transformers':
            # One frame is large, so that a limit on the resolution shows.
            return write_plain_checked(held, Path(out), _made_up((20, 80), fields), device, dtype)
        sample = _made_up((20, 20), fields)
        return write_checked(held, config, Path(out), sample, device, _TOLERANCE[dtype], dtype)


def _made_up(scales: Sequence[int], fields: Mapping[str, Any]) -> Sample:
    """Its frames are 16 x 9 squares of random colours, each `scale` pixels wide."""
    noise = np.random.default_rng(0).integers(0, 256, (len(scales), 9, 16, 3), np.uint8)
    frames = [
        Frame(noise[time].repeat(scale, axis=0).repeat(scale, axis=1), time, 'front')
        for time, scale in enumerate(scales)
    ]
    return Sample('Is it safe?', frames, ['Yes, it is.'], [('Stop?', 'No.')], fields)


def check_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f'{out} exists; name a new folder')


def write_checked(
    held: list,
    config: Mapping,
    out: Path,
    sample: Sample,
    device: str | None,
    tolerance: float,
    precision: str | None = None,
) -> float:
    """Takes the model out of `held`, so that a large one is freed before its copy loads."""
    expected, prompt = held[0]([sample]).float(), held[0].llm.encode(sample, with_answer=True)
    with atomic_path(out.resolve()) as draft:
        try:
            write_export(draft, held.pop(), config)
        except SafetensorError as error:  # as it reports a full disk
            raise OSError(first_line(error)) from error
        gc.collect()
        copy, _ = load_model(draft, None, device, precision)
        if copy.llm.encode(sample, with_answer=True) != prompt:
            raise UserError(f'{out} was not written: its tokenizer spells a prompt differently')
        difference = float((copy([sample]).float() - expected).norm() / expected.norm())
        if not difference <= tolerance:
            raise UserError(
                f"{out} was not written: its logits differ from the source's by {difference:.1%}; "
                'if the model has a part of your own, try hopmm.testing.check_hint on it'
            )
        if not why_not_remote(copy.llm):
            Probe.of(copy, sample.fields).write(copy.llm.lm.source)
    return difference

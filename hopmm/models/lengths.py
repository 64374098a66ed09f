"""Measures a prompt's length with placeholder frames. See `HoP.measure`."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from hopmm.structures import Frame, Sample
from hopmm.structures.sample import FRAME, Prompt


def measure_prompt(
    model: Any, sample: Sample, with_answer: bool, known: dict[Hashable, int]
) -> Prompt:
    prompt = model.llm.encode(sample, with_answer)
    if prompt.spans:  # a base's processor has counted its frames' tokens
        return prompt.with_frames(_with_appended(model, sample, prompt, known))
    # A frame's token count depends on the question only if the fusion appends the hints' tokens.
    question = model.count_tokens(sample.question) if model.appends_tokens else 0
    view = model.encoder.view
    kinds = [(question, view.grid(f), model.reducer and view.content(f)) for f in sample.frames]
    for kind, frame in zip(kinds, sample.frames, strict=True):
        if kind not in known:
            tokens = model.embed_frames([with_stand_in(model, sample, frame)], model.word_hints)
            known[kind] = int(tokens.mask.sum())
    return prompt.with_frames([known[kind] for kind in kinds])


def with_stand_in(model: Any, sample: Sample, frame: Frame) -> Sample:
    """Gives the sample one placeholder frame, and example fields, as its own would not match it."""
    return replace(sample, frames=[frame], fields={**sample.fields, **model.example_fields})


def _with_appended(
    model: Any, sample: Sample, prompt: Prompt, known: dict[Hashable, int]
) -> list[int]:
    """Counts each frame's tokens for a `base`, including any that the fusion appends."""
    lengths = [span.count(FRAME) for span in prompt.spans]
    for row, frame in model.encoder.view.rows_of(sample).items() if model.appends_tokens else ():
        kind = model.count_tokens(sample.question), model.encoder.view.grid(frame)
        if kind not in known:
            _, hints = model.compute_tokens([with_stand_in(model, sample, frame)])
            known[kind] = sum(int(hints[name].mask.sum()) for name in model.fused_hints)
        lengths[row] += known[kind]
    return lengths

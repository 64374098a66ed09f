"""Compares a `base` in hopmm with transformers' own processor, chat template and model."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from hopmm.datasets.toy import Scene, draw_scene
from hopmm.errors import UserError, first_line
from hopmm.evaluation.tables import as_columns
from hopmm.models.runtime import build_model
from hopmm.models.vlm.base import Base
from hopmm.models.vlm.prompt import ChatPromptEncoder, close_reasoning
from hopmm.models.vlm.video import as_video_arguments
from hopmm.structures import Frame, Sample
from hopmm.utils.compat.transformers_building import quiet_transformers
from hopmm.utils.devices import check_device, default_device

_TOKENS = 6
_TOLERANCE = {'fp32': 1e-3, 'bf16': 0.15}  # bf16's own rounding moves SmolVLM's logits by 7%
_FUSED = dict(
    hints=dict(question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention', num_heads=1),
)


class Reference(NamedTuple):
    """transformers' greedy answer to one sample."""

    tokens: Tensor
    """The answer's token ids, `(T,)`."""
    logits: Tensor
    """Their logits, `(T, V)`."""


@dataclass(frozen=True)
class BaseReport:
    """The result of `check_base`. `str(report)` formats it as a table."""

    title: str
    differences: dict[str, float]
    """For each test case, the largest norm of the logits' difference, relative to their norm."""
    tolerance: float
    """The largest difference that counts as agreement."""
    features: dict[str, str]
    """Each of hopmm's features, and whether it works with this base."""

    @property
    def agrees(self) -> bool:
        """Whether every difference is within the tolerance."""
        return all(difference <= self.tolerance for difference in self.differences.values())

    def __str__(self) -> str:
        rows = [
            [case, 'agrees' if difference <= self.tolerance else 'DIFFERS', f'{difference:.1e}']
            for case, difference in self.differences.items()
        ]
        table = as_columns([['Against transformers', '', 'Relative difference'], *rows])
        features = '\n'.join(f'{name}: {state}' for name, state in self.features.items())
        verdict = 'It works as a base.' if self.agrees else 'Do not use it as a base: it differs.'
        if self.tolerance == _TOLERANCE['bf16']:
            verdict += " bf16's rounding can hide a fault or look like one; fp32 is the real check."
        return '\n\n'.join([self.title, table, features, verdict])


@torch.no_grad()
def check_base(
    name: str, processor: Mapping | None = None, device: str | None = None, precision: str = 'fp32'
) -> BaseReport:
    """Checks that a VLM gives the same logits in hopmm as in transformers.

    Both answer a few questions about toy scenes. Only one model is in memory at a time.

    Args:
        name: The VLM's hub name or folder, as for `model.base`.
        processor: Options of its image processor, as for `model.processor`.
        device: The device to run on. Defaults to a GPU, if there is one.
        precision: `fp32`, which can tell small faults from rounding, or `bf16`, for a large model.

    Returns:
        The differences for each test case, and the features that work with this base.

    Examples:
        ```python
        from hopmm.apis.check_base import check_base

        report = check_base('Qwen/Qwen3-VL-2B-Instruct')
        print(report)
        assert report.agrees
        ```
    """
    if precision not in _TOLERANCE:
        raise UserError(f"precision must be 'fp32' or 'bf16', not {precision!r}")
    check_device(device)
    target, base = torch.device(device) if device else default_device(), Base(name, processor)
    cases = _cases(base.clips.has_video)
    cfg = dict(type='HoP', base=name, processor=processor, video_input=True, max_visual_tokens=0)

    def build(**more: Any) -> Any:
        gc.collect()
        return build_model(cfg | more, target, precision, for_training=False).eval()

    # This raises if hopmm cannot use the chat template.
    prompts = ChatPromptEncoder(base, None, thinking=False, labels=None)
    peer = base.load(torch.float32 if precision == 'fp32' else torch.bfloat16).to(target)
    samples = {sample.origin: sample for batch in cases.values() for sample in batch}
    expected = {
        origin: _reference(peer, _inputs(base, prompts.chat_template, sample))
        for origin, sample in samples.items()
    }
    del peer

    model = build()
    differences = {case: _answering(model, batch, expected) for case, batch in cases.items()}
    differences['Training'] = _training(model, list(samples.values()), expected)
    features = dict(_features(model))
    del model
    try:
        fused = _answering(build(**_FUSED), cases['One frame'], expected)
        differences['A new fusion'], features['Fused hints'] = fused, 'on'
    except UserError as error:
        features['Fused hints'] = f'off: {first_line(error)}'
    known = 'a known family' if base.is_known else 'an unknown family'
    title = f'{name}: {base.config.model_type}, {known}; {precision} on {target}'
    return BaseReport(title, differences, _TOLERANCE[precision], features)


def _cases(has_video: bool) -> dict[str, list[Sample]]:
    scene = Scene(light='red', has_car=True, pedestrian_side='left')
    wide, tall = (
        Frame(np.asarray(draw_scene(scene, Random(seed))[0].resize(size)))
        for seed, size in enumerate([(640, 240), (160, 400)])
    )
    one = Sample('What is in the picture?', [wide])
    two = Sample('Is it safe to go?', [wide, tall])
    none = Sample('What does a red light mean?')
    history = replace(one, question='Why?', history=[('May I go?', 'No, wait.')])
    other = replace(two, question='How do the two pictures differ from each other?')
    frames = [Frame(np.roll(wide.pixels, 80 * n, axis=1), time=0.5 + n) for n in range(3)]
    video = Sample('What moves?', frames)
    one, two, none, history, other, video = (
        replace(sample, origin=f'check {number}')
        for number, sample in enumerate([one, two, none, history, other, video], start=1)
    )
    videos = {'A video': [video], 'A video beside images': [one, video]} if has_video else {}
    return {
        'One frame': [one],
        'Frames of two sizes': [two],
        'No frame': [none],
        'With history': [history],
        'In a batch': [one, two, none],
        'Questions that share a clip': [two, one, other, history],
        **videos,
    }


@quiet_transformers()
def _inputs(base: Base, template: str, sample: Sample) -> Any:
    """Runs transformers' own chat template and processor."""
    texts = [*(text for turn in sample.history for text in turn), sample.question]
    messages = [
        {'role': ('user', 'assistant')[number % 2], 'content': [{'type': 'text', 'text': text}]}
        for number, text in enumerate(texts)
    ]
    times = [frame.time for frame in sample.frames if frame.time is not None]
    media = [{'type': 'video'}] if times else [{'type': 'image'}] * len(sample.frames)
    messages[0]['content'] = [*media, *messages[0]['content']]
    # SmolVLM2's processor has a template of its own for videos.
    chosen = None if times and base.processor.chat_template else template
    text = base.processor.apply_chat_template(
        messages, chosen, add_generation_prompt=True, enable_thinking=False
    )
    video = {}
    if times:
        video = as_video_arguments(times)
        if base.frames.options:  # they may set its resolution
            video |= base.clips.video_options(len(times))
    return base.process(close_reasoning(text, base.reasoning_tokens), sample.frames, video)


def _reference(peer: Any, inputs: Any) -> Reference:
    with quiet_transformers():
        peer.generation_config = transformers.GenerationConfig(
            max_new_tokens=_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        output = peer.generate(**inputs.to(peer.device, dtype=peer.dtype))
    return Reference(output.sequences[0, -len(output.logits) :], torch.cat(output.logits))


def _answering(model: Any, batch: Sequence[Sample], expected: Mapping[str, Reference]) -> float:
    """Compares decoding logits with teacher forcing, so that a near tie cannot derail the check."""
    tokens, logits = map(torch.stack, zip(*(expected[each.origin] for each in batch), strict=True))
    with model.autocast():
        first, state = model.llm.prefill(batch, model.embed_frames(batch), _TOKENS)
        steps = [first, *(model.llm.step(state, column) for column in tokens.T[:-1])]
    return _difference(torch.stack(steps, dim=1), logits)


def _training(model: Any, batch: Sequence[Sample], expected: Mapping[str, Reference]) -> float:
    """Compares the training pass's logits for the first token of each answer."""
    answered = [replace(sample, references=['Yes.']) for sample in batch]
    rows = model(answered).split([model.count_answer_tokens([each]) for each in answered])
    firsts = torch.stack([expected[each.origin].logits[0] for each in batch])
    return _difference(torch.stack([row[0] for row in rows]), firsts)


def _difference(logits: Tensor, expected: Tensor) -> float:
    return float(((logits.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def _features(model: Any) -> Iterator[tuple[str, str]]:
    llm, base = model.llm, model.llm.base
    frame = Frame(np.zeros((900, 1600, 3), np.uint8))
    layout = base.clips.fitted(frame).layout
    rows = base.clips.rows_of(Sample('', [replace(frame, time=n) for n in range(4)])).values()
    yield 'Tokens for a lone frame of 1600 x 900', str(layout.image_tokens)
    yield 'Tokens for a video of four such frames', str(sum(r.layout.image_tokens for r in rows))
    yield 'Video input', 'on' if base.clips.has_video else 'off: untiled frames with their times'
    shares = llm.packs_questions or llm.copies_prefix
    yield 'One prefill for the questions about a clip', 'on' if shares else 'off: a row for each'
    yield 'Packing them in training', 'on' if llm.packs_questions else 'off: a row for each'
    yield 'Training the projector', 'on' if base.is_split else 'only with the tower'
    yield 'Patch grid, for pictures and Efficient HoP', 'off' if layout.patch_grid is None else 'on'
    if base.reasoning_tokens:
        yield 'Reasoning', 'off, unless model.llm.thinking=True'
    yield 'Hints in words', 'on'

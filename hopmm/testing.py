"""Checks a hint against the contract that hopmm's cache, batching and training rely on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from hopmm.apis.arguments import with_files
from hopmm.config.loading import load_config
from hopmm.errors import UserError, first_line
from hopmm.media import VideoSampling
from hopmm.media.decoding import read_clip
from hopmm.models.checkpoints.folder import Checkpoint, save_checkpoint
from hopmm.models.losses import LossCollector
from hopmm.models.runtime import MemoryFeatureCache, build_model
from hopmm.models.tiny import shrink
from hopmm.structures import Context, Frame, Sample, Tokens

_NAME = 'checked'


class HintError(AssertionError):
    """Raised by `check_hint`. Its message has one line for each fault, with how to fix it."""


def check_hint(
    hint: Mapping,
    fields: Mapping | Sequence[Mapping] = ({},),
    base: str = 'smolvlm-256m_camvid',
    clip: Any = None,
) -> None:
    """Tests a hint in a tiny random model on the CPU. Call it from your plugin's tests.

    It checks that:

    - shapes, masks and grids agree, and real tokens are finite;
    - a frame gets the same tokens alone, in a batch and in a second call;
    - the hint reads the inputs that `reads` declares, and no others;
    - `extract`, which is cached, uses no trainable parameter;
    - each trainable parameter gets a finite gradient from each batch, even from a blank frame;
    - the hint runs under bf16 autocast;
    - its tokens are the same after a checkpoint is saved and loaded.

    Args:
        hint: The hint's config, such as `dict(type='MyHint', width=8)`. The type may be the class.
        fields: One or more example rows of a table's other columns, if the hint reads them.
        base: The config whose tiny version hosts the hint.
        clip: A clip to use instead of the synthetic ones, for a hint that needs certain cameras,
            times or a number of frames. It may be `Footage`, a list of `Frame`s, or anything else
            that `HoPInferencer` takes.

    Raises:
        HintError: If any check fails.

    Examples:
        >>> from hopmm.models import Hint
        >>> from hopmm.structures import Tokens
        >>> from hopmm.testing import check_hint
        >>> class MeanColour(Hint):
        ...     out_width = 3
        ...
        ...     def forward(self, features, context):
        ...         return Tokens.dense(context.images().mean(dim=(2, 3))[:, None])
        >>> check_hint(dict(type=MeanColour))
    """
    cfg = shrink({**load_config(base).model, 'hints': None})
    cfg.update(hints={_NAME: hint}, fusion={'type': 'JointCrossAttention'})
    fields, faults = [fields] if isinstance(fields, Mapping) else fields, list[str]()
    example = None if clip is None else read_clip(clip, VideoSampling.from_config(cfg.get('video')))
    fields = [with_files(each, clip) for each in fields]
    with torch.random.fork_rng(devices=[]):
        for check in _CHECKS:
            try:
                faults += check(_Trial(cfg, fields, example))
            except Exception as error:
                cause = '' if isinstance(error, UserError) else f'{type(error).__name__}: '
                faults.append(f'it fails {check.__doc__}: {cause}{first_line(error)}')
                if check is _CHECKS[0]:  # the others would fail the same way
                    raise HintError(_report(hint, faults)) from error
    if faults:
        raise HintError(_report(hint, faults))


class _Trial:
    def __init__(
        self, cfg: dict, fields: Sequence[Mapping[str, Any]], example: list[Frame] | None
    ) -> None:
        self.cfg, self.model = cfg, self.build(cfg, seed=0)
        self.hint = self.model.hints[_NAME]
        self.trainable = {n: w for n, w in self.hint.named_parameters() if w.requires_grad}
        clips = _made_up_clips() if example is None else _variants_of(example)
        questions = ['Is it safe to go on?', 'Why?', 'What is crossing the road ahead of the bus?']
        self.samples = [
            Sample(
                question,
                frames,
                ['No.'],
                fields=fields[number % len(fields)],
            )
            for number, (question, frames) in enumerate(zip(questions, clips, strict=True))
        ]

    @staticmethod
    def build(cfg: dict, seed: int, precision: str = 'fp32') -> Any:
        torch.manual_seed(seed)
        return build_model(cfg, 'cpu', precision, {'max_gb': 0}).eval()

    def tokens(self, samples: Sequence[Sample] | None = None) -> Tokens:
        return self.model.compute_tokens(samples or self.samples)[1][_NAME]

    @torch.no_grad()
    def rows(self, samples: Sequence[Sample] | None = None) -> list[torch.Tensor]:
        tokens = self.tokens(samples)
        return [values[mask] for values, mask in zip(tokens.values, tokens.mask, strict=True)]

    @torch.no_grad()
    def learn(self) -> None:
        for weight in self.trainable.values():
            weight += 0.1 * torch.randn_like(weight)


# Each check's docstring is part of an error message: it completes "it fails ...".
def _check_shapes(trial: _Trial) -> Iterator[str]:
    """on a batch of clips"""
    tokens = trial.tokens()
    if tokens.mask.dtype != torch.bool or tokens.mask.shape != tokens.values.shape[:2]:
        raise UserError('its mask must be bool, of shape (frames, tokens), True for real tokens')
    if not tokens.values.is_floating_point() or not tokens.values[tokens.mask].isfinite().all():
        raise UserError('its real tokens must be finite floats; mask those that have no value')
    LossCollector({f'hints.{_NAME}': trial.hint}).take(f'hints.{_NAME}', tokens)
    if not tokens.mask.any():
        yield 'its mask hides every token; True marks the real ones (does it need `fields`?)'
    grids = tokens.grids or [(0, 0)] * len(tokens.mask)
    if len(grids) != len(tokens.mask) or any(h * w > tokens.mask.shape[1] for h, w in grids):
        yield 'its grids must give one (height, width) a frame, of no more cells than it has tokens'


def _check_batching(trial: _Trial) -> Iterator[str]:
    """on clips one by one"""
    together = trial.rows()
    if not _same(together, trial.rows()):
        yield 'two calls give different tokens; draw random numbers only while `self.training`'
        return
    if not _same(together, [row for sample in trial.samples for row in trial.rows([sample])]):
        yield (
            "a frame's tokens depend on its batch-mates; keep rows apart in `forward`, and leave "
            'padding out of its mask and of any mean'
        )
    with patch('hopmm.models.token_source.frames_at_once', return_value=8):  # as on a GPU
        if not _same(together, trial.rows()):
            yield '`extract` mixes the frames of a call; a row must not depend on the other rows'


def _check_reads(trial: _Trial) -> Iterator[str]:
    """while its reads are watched"""
    with patch.object(Context, '_read', autospec=True, side_effect=Context._read) as read:
        trial.tokens()
    calls = [call.args for call in read.call_args_list]
    own = {type(part).__name__ for part in trial.hint.modules()}
    used = {name for context, name in calls if context.reader.removesuffix('.extract') in own}
    # Any hint may list `frames`, since a row is a frame.
    if unused := set(trial.hint.reads) - used - {'frames'}:
        yield f'it never reads {", ".join(sorted(unused))}; drop that from `reads`, to share more'


def _check_caching(trial: _Trial) -> Iterator[str]:
    """with the feature cache"""
    trial.model.feature_cache = MemoryFeatureCache()
    trial.rows()
    trial.learn()
    cached = trial.rows()
    trial.model.feature_cache = None
    fresh = trial.rows()
    if _same(fresh, trial.rows()) and not _same(cached, fresh):
        yield '`extract` is cached, and uses a trainable parameter; move that use to `forward`'


def _check_gradients(trial: _Trial) -> Iterator[str]:
    """in training, where a batch may also be one blank frame with no time"""
    trial.model.train()
    fields = {**trial.samples[0].fields, **trial.model.example_fields}
    blank = replace(trial.samples[0], frames=[Frame.blank()], fields=fields)
    idle, broken = set(), set()
    for batch in [trial.samples, [blank], *([sample] for sample in trial.samples)]:
        trial.model.zero_grad()
        tokens = trial.tokens(batch)
        if wrong := [name for name, loss in tokens.losses.items() if not loss.isfinite().all()]:
            yield f'its loss {wrong[0]!r} is not finite; give 0 for a row that has no target'
            return
        total = tokens.values[tokens.mask].square().sum() + sum(
            map(torch.sum, tokens.losses.values())
        )
        if total.requires_grad:
            total.backward()
        for name, weight in trial.trainable.items():
            if weight.grad is None:
                idle.add(name)
            elif not weight.grad.isfinite().all():
                broken.add(name)
    if idle:
        yield (
            f'{", ".join(sorted(idle))} get no gradient from some batches, which hangs a run on '
            'several GPUs; use them in every call of `forward`, or freeze them'
        )
    if broken:
        yield f'{", ".join(sorted(broken))} get NaN gradients; keep NaN out of masked inputs too'


def _check_bf16(trial: _Trial) -> Iterator[str]:
    """under bf16 autocast"""
    if not trial.build(trial.cfg, 0, 'bf16')(trial.samples[1:2]).isfinite().all():
        yield 'under bf16 autocast its tokens are not finite'


def _check_saving(trial: _Trial) -> Iterator[str]:
    """when it is saved and loaded"""
    trial.learn()
    saved = trial.rows()
    if not _same(saved, trial.rows()):
        return
    with TemporaryDirectory() as folder:
        save_checkpoint(Path(folder, 'saved'), trial.model, {})
        trial.model = trial.build(trial.cfg, seed=1)
        Checkpoint.open(Path(folder, 'saved')).load_into(trial.model)
    if not _same(saved, trial.rows()):
        yield (
            'it gives other tokens once saved and loaded; make each tensor that it keeps an '
            'nn.Parameter or a buffer, and each list of layers an nn.ModuleList'
        )


_CHECKS: Sequence[Callable[[_Trial], Iterator[str]]] = (
    *(_check_shapes, _check_batching, _check_reads, _check_caching),
    *(_check_gradients, _check_bf16, _check_saving),
)


def _made_up_clips() -> list[list[Frame]]:
    clips = [[(48, 80)] * 3, [(48, 80)], [(64, 40)] * 2]
    return [
        [_frame(10 * number + n, *size, time=n / 2) for n, size in enumerate(sizes)]
        for number, sizes in enumerate(clips)
    ]


def _variants_of(example: list[Frame]) -> list[list[Frame]]:
    """Makes clips with the same cameras and times but other pixels, to expose mixed-up clips."""
    changes: list[Callable] = [np.copy, np.fliplr, np.invert]
    return [[replace(f, pixels=change(f.pixels).copy()) for f in example] for change in changes]


def _frame(seed: int, height: int, width: int, time: float) -> Frame:
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Frame(blocks.repeat(8, axis=0).repeat(8, axis=1), time)


def _same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _report(hint: Mapping, faults: Sequence[str]) -> str:
    name = getattr(hint.get('type'), '__name__', hint.get('type'))
    return '\n'.join([f'{name} breaks the contract of a hint:', *(f'- {f}' for f in faults)])

"""Records the hints' outputs and the model's attention, which `visualization.panels` draws."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from hopmm.errors import UserError
from hopmm.models import Fusion, HoP, SceneWords
from hopmm.models.fusions.base import CrossAttention
from hopmm.models.llms import FRAME
from hopmm.structures import Context, Features, Finding, Frame, Prediction, Sample, Tokens
from hopmm.structures.batch import BatchLayout

VISUAL = 'visual tokens'

_FusionShares = dict[str, dict[str, Tensor]]
"""Maps a layer and a source to that source's share of the attention, as `(frames, queries)`."""


@dataclass
class FrameExplanation:
    """The maps of one frame. Each has shape `(H, W, ...)` and covers the encoder's view."""

    frame: Frame
    content: tuple[float, float, float, float]
    """The frame's box within the view, as (left, top, right, bottom) from 0 to 1."""
    encoder: np.ndarray | None
    """The encoder's tokens, or None if the positions of its patches are unknown."""
    hint_maps: dict[str, np.ndarray] = field(default_factory=dict)
    """The tokens of each hint that has a grid, with NaN where they are masked."""
    regions: dict[str, list[Finding]] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    """The text of each hint in words."""
    token_counts: dict[str, int] = field(default_factory=dict)
    fusion: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """Maps a fusion layer and a source to the share of each patch's attention that it gets."""
    llm: dict[str, np.ndarray] = field(default_factory=dict)
    """The LLM's attention on this frame, for each key of `Explanation.answers`."""


@dataclass
class Explanation:
    """The result of `HoPInferencer.explain`: the answers, and the maps of each frame."""

    question: str
    answers: dict[str, str]
    """The answers `with hints` and `without hints`. A baseline has only the second."""
    frames: list[FrameExplanation]
    finish_reason: str | None = None
    """Why `answer` ended. See `Prediction`."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """The probability of each choice, if the question has choices."""

    @property
    def answer(self) -> str:
        """The model's usual answer, which uses its hints if it has any."""
        return next(iter(self.answers.values()))

    def frame_shares(self, name: str | None = None) -> list[float]:
        """Computes how the LLM divides its attention among the frames.

        Args:
            name: A key of `answers`. Defaults to the first.

        Returns:
            One share for each frame, summing to 1. The list is empty if no attention was recorded.
        """
        name = name or next(iter(self.answers))
        sums = [float(frame.llm[name].sum()) for frame in self.frames if name in frame.llm]
        return [each / (sum(sums) or 1) for each in sums]


def _findings_of(hint: Any, rows: int, features: Features, context: Context) -> list[list[Finding]]:
    if isinstance(hint, SceneWords):
        return hint.findings_by_frame(features, context)
    return [hint.find_regions(context.take([row])) for row in range(rows)]


@torch.no_grad()
def explain(model: HoP, sample: Sample, max_new_tokens: int) -> Explanation:
    """Answers with the hints, and again with their tokens masked, as `hopmm test --probe` does."""
    if not sample.frames:
        raise UserError('there is no frame to explain')
    tokens: dict[str, Tokens] = {}
    regions: dict[str, list[list[Finding]]] = {}
    texts: dict[str, list[str]] = {}
    shown = list(model.encoder.view.rows_of(sample).values())
    rows = BatchLayout.of([sample], model.encoder.view).row_of_frame

    def keep(name: str, source: Any, inputs: tuple, output: Tokens) -> None:
        tokens[name] = output
        if name != VISUAL:
            regions[name] = _findings_of(source, len(output.mask), *inputs)
        if name in model.word_hints:
            texts[name] = source.describe(*inputs)
        # A per-clip hint has one row, which belongs to the last frame.
        if getattr(source, 'per_clip', False):
            earlier = len(shown) - 1
            tokens[name] = output.take([0] * len(shown))
            regions[name] = [[]] * earlier + regions[name]
            if name in texts:
                tokens[name] = tokens[name].only_rows([earlier])
                texts[name] = [''] * earlier + texts[name]

    with ExitStack() as hooks:
        for name, source in {VISUAL: model.encoder, **model.hints}.items():
            hooks.enter_context(source.register_forward_hook(partial(keep, name)))
        shares = hooks.enter_context(_recording_fusion(model.fusion)) if model.fusion else {}
        first = _answer(model, sample, max_new_tokens)
    runs = {'with hints' if model.hints else 'without hints': first}
    if model.hints:
        runs['without hints'] = _answer(model, sample, max_new_tokens, list(model.hints))

    frames = []
    for frame, row in zip(sample.frames, rows, strict=True):  # merged frames share their maps
        described = _describe(model, shown[row], row, tokens, shares)
        merged = [number for number, own in enumerate(rows) if own == row]
        found = {name: each[row] for name, each in regions.items() if each and each[row]}
        looks = {name: maps[merged[-1]] / len(merged) for name, (_, maps) in runs.items() if maps}
        words = {
            name: each[row]
            for name, each in texts.items()
            if each[row] or not model.hints[name].per_clip
        }
        frames.append(replace(described, frame=frame, regions=found, words=words, llm=looks))
    answers = {name: prediction.answer for name, (prediction, _) in runs.items()}
    ending, probabilities = first[0].finish_reason, dict(first[0].probabilities or {})
    return Explanation(sample.question, answers, frames, ending, probabilities)


class _LastQueryAttention(TorchFunctionMode):
    """Records the last query's weights in each `scaled_dot_product_attention`, while `is_on`.

    In generation, that is the attention behind each new token. transformers' `output_attentions`
    would keep the weights of every query, which take 17 GB for five frames in LLaVA.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_on = False
        self._rows: list[tuple[int, Tensor]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if self.is_on and func is scaled_dot_product_attention:
            self._record(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def over_the_prompt(self, layers: int) -> Tensor | None:
        """Returns the attention on each prompt position, averaged over heads, layers and steps."""
        if not self._rows or len(self._rows) % layers:
            return None
        length = self._rows[0][0]
        # A sliding window holds only the last keys.
        whole = (
            pad(row, (length + call // layers - len(row), 0))
            for call, (_, row) in enumerate(self._rows)
        )
        return torch.stack([row[:length] for row in whole]).mean(0)

    def _record(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *_: Any,
        scale: float | None = None,
        **__: Any,
    ) -> None:
        with torch.autocast(query.device.type, enabled=False):
            keys = key[0].float().repeat_interleave(query.shape[1] // key.shape[1], dim=0)
            logits = (keys @ query[0, :, -1, :, None].float())[..., 0]
        logits *= scale or query.shape[-1] ** -0.5
        if attn_mask is not None:
            last = attn_mask[0, :, -1]
            logits += last.float().log() if last.dtype == torch.bool else last
        self._rows.append((query.shape[2], logits.softmax(-1).mean(0).cpu()))


@contextmanager
def _recording_fusion(fusion: Fusion) -> Iterator[_FusionShares]:
    shares: _FusionShares = {}
    names: dict[int, str] = {}

    def name_sources(fuse: Callable, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        names.update({id(tokens): name for name, tokens in {VISUAL: visual, **hints}.items()})
        return fuse(visual, hints)

    def record(name: str, layer: Any, inputs: tuple, _: Any) -> None:
        queries, sources = inputs[0], list(inputs[1])
        parts = zip(sources, layer.shares(queries, sources).cpu().unbind(-1), strict=True)
        shares[name] = {names.get(id(s), f'source {n}'): x for n, (s, x) in enumerate(parts, 1)}

    with ExitStack() as hooks:
        hooks.enter_context(patch.object(fusion, 'fuse', partial(name_sources, fusion.fuse)))
        for name, layer in fusion.named_modules():
            if isinstance(layer, CrossAttention):
                hook = partial(record, name.removeprefix('layers.'))
                hooks.enter_context(layer.register_forward_hook(hook))
        yield shares


def _describe(
    model: HoP, frame: Frame, row: int, tokens: dict[str, Tokens], shares: _FusionShares
) -> FrameExplanation:
    grid = rows, columns = model.encoder.view.grid(frame)
    counts = {name: int(each.mask[row].sum()) for name, each in tokens.items()}
    maps = {
        name: _on_grid(
            each.values[row].masked_fill(~each.mask[row, :, None], torch.nan), each.grids[row]
        )
        for name, each in tokens.items()
        if each.grids and counts[name]
    }
    fusion = {
        layer: {name: _on_grid(share[row], grid) for name, share in sources.items()}
        for layer, sources in shares.items()
        if VISUAL in maps and all(share.shape[1] >= rows * columns for share in sources.values())
    }
    content = model.encoder.view.content_share(frame)
    encoder = maps.pop(VISUAL, None)
    return FrameExplanation(frame, content, encoder, maps, token_counts=counts, fusion=fusion)


def _answer(
    model: HoP, sample: Sample, max_new_tokens: int, without_hints: Collection[str] = ()
) -> tuple[Prediction, list[np.ndarray]]:
    """Returns the answer, and its attention over each frame if the LLM uses PyTorch's SDPA."""
    recorder, given = _LastQueryAttention(), list[Tokens]()

    def recorded(generate: Callable, samples: Any, visual: Tokens, *rest: Any) -> Any:
        given.append(visual)
        recorder.is_on = True
        return generate(samples, visual, *rest)

    with (
        patch.object(model.llm, 'generate', partial(recorded, model.llm.generate)),
        # A compiled graph would hide its attention calls.
        patch.object(model.llm, 'compiled_step', None, create=True),
        torch.compiler.set_stance('force_eager'),
        recorder,
    ):
        if sample.choices:  # they are scored without decoding, so record one decoding step
            with model.autocast():
                model.llm.generate([sample], model.embed_frames([sample], without_hints), 1)
            recorder.is_on = False
        (prediction,) = model([sample], 'predict', max_new_tokens, without_hints)
    (visual,), attention = given, recorder.over_the_prompt(_attention_layers(model.llm))
    if attention is None or not visual.grids:
        return prediction, []
    mask = visual.mask.cpu()
    (prompt,) = model.llm.full_prompts([sample], visual, with_answer=False)
    rows = torch.zeros(mask.shape).masked_scatter(
        mask, attention[torch.tensor(prompt.ids) == FRAME]
    )
    return prediction, list(map(_on_grid, rows, visual.grids))


def _attention_layers(llm: Any) -> int:
    kinds = getattr(getattr(llm, '_text_config', None), 'layer_types', None) or ()
    return len(llm.layers) - list(kinds).count('linear_attention') or 1


def _on_grid(row: Tensor, grid: tuple[int, int]) -> np.ndarray:
    return row[: grid[0] * grid[1]].unflatten(0, grid).float().cpu().numpy()

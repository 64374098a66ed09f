"""A base's vision tower and projector, as hopmm's encoder and adapter."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hopmm.errors import HopmmWarning, UserError
from hopmm.models.adapters import Adapter
from hopmm.models.encoders import Encoder
from hopmm.models.families import patch_size_of
from hopmm.models.llms.memory_saving import add_lora, lora_config, recompute_activations
from hopmm.models.vlm.base import Base, BasePart, graph_anchor, keep_image_side, keep_only
from hopmm.models.vlm.clips import ProcessorView
from hopmm.models.vlm.features import Form, FrameDetails, flatten_features
from hopmm.models.vlm.frames import VIDEO_PIXELS, FrameLayout, Processed
from hopmm.models.vlm.tower import (
    READS_MORE,
    Replay,
    Tower,
    Unreachable,
    hollow_out,
    image_features,
    tapped_outputs,
)
from hopmm.registry import ADAPTERS, MODELS
from hopmm.structures import Context, Features, Rendering, Tokens, View
from hopmm.structures.tokens import derive, length_mask, to_device

_VIEW_PATCHES = 24  # The side of the teachers' grid, in patches, if the frame's grid is unknown.
_CANNOT_TRAIN = (
    "this base's projector is part of its encoder, and trains only with "
    'model.encoder.freeze=False; model.adapter.freeze=True silences this'
)


@MODELS.register_module()
class VLMEncoder(Encoder):
    """The vision tower of a `base`, which runs on the output of the base's own processor.

    Its tokens are the last block's patches, scaled to a root mean square of about 1. The patches
    that cover the whole frame come first, row by row, and any tiles follow. If the base cannot be
    split at its patches, the tokens are the projector's output.

    Args:
        pretrained: The base. Injected from `model.base`. In a stage of Efficient HoP, give the
            base's name.
        freeze: False trains the tower's embeddings and blocks. Its features are then not cached.
        lora: Arguments of peft's `LoraConfig`, to train the tower's blocks with LoRA.
        recompute: Whether to use activation checkpointing, for a tower that trains.
        processor: Only for a stage of Efficient HoP: the options that `model.processor` will have.
        max_visual_tokens: Only for such a stage: the model's budget, if a lone frame exceeds it.
    """

    def __init__(
        self,
        pretrained: Base | str | Mapping,
        freeze: bool = True,
        lora: Mapping | None = None,
        recompute: bool = False,
        processor: Mapping | None = None,
        max_visual_tokens: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(lora, Mapping | None):
            raise UserError(f'lora must be a dict, such as dict(r=8), not {lora!r}')
        if isinstance(pretrained, Base) and (processor, max_visual_tokens) != (None, None):
            raise UserError('give those options as model.processor and model.max_visual_tokens')
        base = self.base = Base.of(pretrained, processor)
        if max_visual_tokens:
            base.clips.max_visual_tokens = max_visual_tokens
        self.trains_whole, self.lora = not freeze and lora is None, lora
        self.recompute, self.out_width = recompute, base.config.get_text_config().hidden_size
        self.tower = BasePart(base, self._cut)
        patch = patch_size_of(getattr(base.config, 'vision_config', None)) or 16
        self.view = ProcessorView('stretch', _VIEW_PATCHES * patch, patch, base.clips)

    @property
    def has_frozen_half(self) -> bool:
        return not self.trains_whole and self.lora is None

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [Processed(self.base.clips.fitted)]

    def extract(self, context: Context) -> Features:
        self.tower.require_loaded()
        rows = [
            self._encode(*context.take([row]).render(Processed(self.base.clips.fitted)))
            for row in range(len(context.frames))
        ]
        return {name: pad_sequence([row[name] for row in rows], True) for name in rows[0]}

    def forward(self, features: Features, context: Context) -> Tokens:
        if not self.has_frozen_half:
            features = self.extract(context)
            features['tokens'] = features['tokens'] + graph_anchor(self)
        layouts = [self.base.clips.fitted(frame).layout for frame in context.frames]
        counts, *forms = features['shape'].cpu().unbind(1)
        values, deepstack = features['tokens'], features.get('side')  # (F, N, D), (F, N, L, D)
        mask = length_mask(counts, values)
        if not self.base.is_split:
            details = [
                FrameDetails(layout, form=Form(bool(is_list), int(tile_length)))
                for layout, is_list, tile_length in zip(layouts, *forms, strict=True)
            ]
            return Tokens(values, mask, side=deepstack, details=details)

        orders = [_grid_first(layout, values.shape[1]) for layout in layouts]
        index = torch.arange(len(values))[:, None], torch.stack(orders)
        index = to_device(index[0], values.device), to_device(index[1], values.device)
        values, deepstack = values[index].float(), None if deepstack is None else deepstack[index]
        scales = _scales(values, mask)
        details = [
            FrameDetails(layout, order[:count], scale[:count])
            for layout, order, scale, count in zip(layouts, orders, scales, counts, strict=True)
        ]
        return Tokens(values / scales, mask, _grids_of(layouts), deepstack, details=details)

    def _encode(self, image_inputs: Mapping[str, Tensor]) -> Features:
        model, form = self.tower.model, Form(False, 0)
        if self.base.is_split:
            blocks = model.get_submodule(self._blocks)
            *tapped, tokens = tapped_outputs(model, blocks, self._taps, image_inputs)
            deepstack = torch.stack(tapped, dim=1) if tapped else None
        else:
            tokens, deepstack, form = flatten_features(image_features(model, image_inputs))
        features = {'tokens': tokens, 'shape': to_device([len(tokens), *form], tokens.device)}
        return features if deepstack is None else {**features, 'side': deepstack}

    def _cut(self, model: Any) -> None:
        keep_image_side(model.requires_grad_(False))
        trained, layers = list(model.parameters()), model
        if self.base.is_split or self.recompute or self.lora is not None:
            tower = Tower.of(model)
            layers = tower.blocks
        if self.base.is_split:
            keep_only(model, [tower.module])
            for merger in tower.mergers():  # DeepStack's mergers run between the blocks
                for each in merger if isinstance(merger, nn.ModuleList) else [merger]:
                    hollow_out(each, _unchanged)
            del layers[tower.taps[-1] + 1 :]
            trained = tower.own_parameters()
            self._blocks = next(name for name, each in model.named_modules() if each is layers)
            self._taps, self.side_layers = tower.taps, len(tower.taps) - 1
            self.out_width = tower.width
        for weight in trained:
            weight.requires_grad_(self.trains_whole)
        if self.lora is not None:
            names = [name for name, module in layers.named_modules() if type(module) is nn.Linear]
            add_lora(layers, lora_config({'target_modules': names, **self.lora}), 'encoder')
        if self.recompute:
            recompute_activations(layers)


@ADAPTERS.register_module()
class VLMAdapter(Adapter):
    """The projector of a `base`: everything between its vision blocks and its language model.

    If the base cannot be split at its tower's patches, the encoder runs the projector, and this
    part is empty.

    Args:
        pretrained: The base. Injected from `model.base`.
        visual_width: The width of the encoder's tokens. Injected.
        text_width: The LLM's hidden size. Injected.
        off_grid_tokens: Whether the fusion appends tokens to the patches. They then get a linear
            layer of their own. Injected.
        freeze: Whether to freeze the projector.
    """

    def __init__(
        self,
        pretrained: Base | str | Mapping,
        visual_width: int,
        text_width: int,
        off_grid_tokens: bool = False,
        freeze: bool = False,
    ) -> None:
        super().__init__()
        base, self.freeze, self._is_checked = Base.of(pretrained), freeze, False
        self.projector = BasePart(base, self._cut) if base.is_split else None
        self.off_grid = nn.Linear(visual_width, text_width) if off_grid_tokens else None

    def forward(self, visual: Tokens) -> Tokens:
        if self.projector is None:
            if torch.is_grad_enabled() and not self.freeze:
                warnings.warn(_CANNOT_TRAIN, HopmmWarning, stacklevel=1)
            return visual
        self.projector.require_loaded()
        frames: Sequence[Any] = visual.details or ()
        tokens, deepstack, forms = zip(
            *(self._project(self.projector.model, visual, row) for row in range(len(frames))),
            strict=True,
        )
        values = pad_sequence(list(tokens), batch_first=True) + graph_anchor(self.projector)
        counts = torch.tensor(list(map(len, tokens)))
        grids = list(map(_token_grid, frames))
        projected = Tokens(
            values,
            length_mask(counts, values),
            [grid for grid in grids if grid] if all(grids) else None,
            None if deepstack[0] is None else pad_sequence(list(deepstack), batch_first=True),
            details=[
                FrameDetails(f.layout, form=form) for f, form in zip(frames, forms, strict=True)
            ],
        )
        if self.off_grid is None:
            return projected
        patches = max(len(frame.order) for frame in frames)
        mask = derive(lambda mask: mask[:, patches:], visual.mask)
        return Tokens.join([projected, Tokens(self.off_grid(visual.values[:, patches:]), mask)])

    def _project(self, model: Any, visual: Tokens, row: int) -> tuple[Tensor, Tensor | None, Form]:
        frame, device = (visual.details or ())[row], visual.values.device
        count, as_in_tower = len(frame.order), to_device(frame.order.argsort(), device)
        tapped = [] if visual.side is None else visual.side[row, :count].unbind(1)
        taps = [tap[as_in_tower] for tap in (*tapped, visual.values[row, :count] * frame.scale)]
        output = self._replay.image_features(model, frame.layout.inputs_on(device), taps)
        tokens, deepstack, form = flatten_features(output)
        if VIDEO_PIXELS in frame.layout.image_inputs:  # only a video's last frame keeps its newline
            tokens = tokens[: frame.layout.image_tokens]
        if len(tokens) != frame.layout.image_tokens:
            raise UserError(
                f'the base makes {len(tokens)} tokens of a frame, and its processor leaves room '
                f'for {frame.layout.image_tokens}; check model.processor'
            )
        if not self._is_checked and taps[-1].isfinite().all() and tokens.isnan().any():
            raise Unreachable.of(model, READS_MORE)
        self._is_checked = True
        return tokens, deepstack, form

    def _cut(self, model: Any) -> None:
        keep_image_side(model)
        tower = Tower.of(model)
        model.requires_grad_(not self.freeze)
        tower.module.requires_grad_(False)
        for merger in tower.mergers():
            merger.requires_grad_(not self.freeze)
        self._replay = Replay(tower)


def _scales(values: Tensor, mask: Tensor) -> Tensor:
    """Returns the `(F, N, D)` divisors that RMS-normalise each token, then each frame's channels.

    The patches come before the tower's last norm, and the fusion has none. Unscaled, a few tokens
    and channels would hold nearly all the energy: in SmolVLM, three channels hold 84%.
    """
    by_token = (values.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    energy = (values / by_token).square().sum(1, keepdim=True)  # padding is zero
    return by_token * (energy / mask.sum(1)[:, None, None] + 1e-6).sqrt()


def _unchanged(hidden_states: Tensor) -> Tensor:
    return hidden_states


def _grid_first(layout: FrameLayout, length: int) -> Tensor:
    """Returns a permutation of `length` tokens: the frame's grid, then the others in order."""
    others = torch.ones(length, dtype=torch.bool)
    grid = others.new_zeros(0).long() if layout.patch_grid is None else layout.patch_grid.flatten()
    others[grid] = False
    return torch.cat([grid, others.nonzero()[:, 0]])


def _grids_of(layouts: Sequence[FrameLayout]) -> list[tuple[int, int]] | None:
    grids = [layout.patch_grid for layout in layouts if layout.patch_grid is not None]
    return [(len(g), g.shape[1]) for g in grids] if len(grids) == len(layouts) else None


def _token_grid(frame: Any) -> tuple[int, int] | None:
    """Returns the projected tokens' grid, if the frame is one tile merged in square blocks."""
    grid, tokens = frame.layout.patch_grid, frame.layout.image_tokens
    if grid is None or len(frame.order) >= 2 * grid.numel():
        return None
    stride = math.isqrt(grid.numel() // tokens)
    is_square = stride**2 * tokens == grid.numel()
    return (grid.shape[0] // stride, grid.shape[1] // stride) if is_square else None

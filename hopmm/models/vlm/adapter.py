import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hopmm.errors import HopmmWarning, UserError
from hopmm.models.adapters import Adapter
from hopmm.models.vlm.base import Base
from hopmm.models.vlm.features import Form, FrameDetails, flatten_features
from hopmm.models.vlm.parts import BasePart, graph_anchor, keep_image_side
from hopmm.models.vlm.tower import READS_MORE, Replay, Tower, Unreachable
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens
from hopmm.structures.transfer import derive, length_mask, to_device

_CANNOT_TRAIN = (
    "this base's projector is part of its encoder, and trains only with "
    'model.encoder.freeze=False; model.adapter.freeze=True silences this'
)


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


def _token_grid(frame: Any) -> tuple[int, int] | None:
    """Returns the projected tokens' grid, if the frame is one tile merged in square blocks."""
    grid, tokens = frame.layout.patch_grid, frame.layout.image_tokens
    if grid is None or len(frame.order) >= 2 * grid.numel():
        return None
    stride = math.isqrt(grid.numel() // tokens)
    is_square = stride**2 * tokens == grid.numel()
    return (grid.shape[0] // stride, grid.shape[1] // stride) if is_square else None

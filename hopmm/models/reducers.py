"""Ways to give the LLM fewer tokens, after the adapter. They change the answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from hopmm.errors import UserError
from hopmm.registry import REDUCERS
from hopmm.structures import Frame, Tokens, View
from hopmm.structures.tokens import flatten_maps
from hopmm.structures.view import cells_in


class Reducer(nn.Module):
    """Masks tokens out, and leaves the others in their places. Registered in `REDUCERS`.

    A constructor may ask for `hint_widths`, which has the hints' names.
    """

    def forward(
        self, visual: Tokens, hints: Mapping[str, Tokens], frames: Sequence[Frame], view: View
    ) -> Tokens:
        raise NotImplementedError


@REDUCERS.register_module()
class DropPadding(Reducer):
    """Drops the tokens that show nothing but the view's padding."""

    def forward(
        self, visual: Tokens, hints: Mapping[str, Tokens], frames: Sequence[Frame], view: View
    ) -> Tokens:
        if not visual.grids:
            raise UserError('model.reducer needs an adapter whose tokens form a grid')
        keeps = torch.ones(visual.mask.shape, dtype=torch.bool)
        for row, (frame, grid) in enumerate(zip(frames, visual.grids, strict=True)):
            shown = cells_in(view.content_share(frame), grid).flatten()
            keeps[row, : len(shown)] = torch.from_numpy(shown)
        return replace(visual, mask=visual.mask & keeps.to(visual.mask.device))


@REDUCERS.register_module()
class AffinityMerge(DropPadding):
    """Drops the padding, and then averages the tokens that a hint says are most alike.

    Args:
        keep: The share of a frame's own tokens that is left.
        hint: The name of a hint whose tokens form a grid.
    """

    def __init__(
        self, hint_widths: Mapping[str, int], keep: float = 0.5, hint: str = 'affinity'
    ) -> None:
        super().__init__()
        if not isinstance(keep, int | float) or not 0 < keep <= 1:
            raise UserError(f'keep must be above 0 and up to 1, not {keep!r}')
        if hint not in hint_widths:
            raise UserError(
                f'hint is {hint!r}, and the model has {", ".join(hint_widths) or "none"}'
            )
        self.keep, self.hint = keep, hint

    def forward(
        self, visual: Tokens, hints: Mapping[str, Tokens], frames: Sequence[Frame], view: View
    ) -> Tokens:
        visual, guide = super().forward(visual, hints, frames, view), hints[self.hint]
        if not guide.grids:
            raise UserError(f'model.reducer.hint: the tokens of {self.hint} form no grid')
        places = torch.arange(visual.mask.shape[1], device=visual.mask.device)
        targets = places.repeat(len(frames), 1)
        for row, grid in enumerate(visual.grids or ()):
            cells = places[: grid[0] * grid[1]][visual.mask[row, : grid[0] * grid[1]]]
            source = guide if guide.mask[row].any() else visual  # as when a probe masks the hint
            maps = adaptive_avg_pool2d(source.take([row]).maps().detach().float(), grid)
            count = max(round(self.keep * len(cells)), 1)
            targets[row, cells] = cells[_cluster(flatten_maps(maps)[0, cells], count)]
        side = None if visual.side is None else _average(visual.side, targets)
        mask = visual.mask & (targets == places)
        return replace(visual, values=_average(visual.values, targets), mask=mask, side=side)


def _cluster(features: Tensor, count: int) -> Tensor:
    """For each token, the one that stands for it. Each round matches the odd ones to the even."""
    sums = normalize(features, dim=-1)
    targets = left = torch.arange(len(sums), device=sums.device)
    while len(left) > count:
        stay, may_go = left[0::2], left[1::2]
        with torch.autocast(sums.device.type, enabled=False):
            likeness, match = (normalize(sums[may_go]) @ normalize(sums[stay]).T).max(dim=1)
        gone = likeness.topk(min(len(left) - count, -(-len(may_go) // 2))).indices
        sums.index_add_(0, stay[match[gone]], sums[may_go[gone]])
        moves = torch.arange(len(sums), device=sums.device)
        targets = moves.index_copy(0, may_go[gone], stay[match[gone]])[targets]
        left = targets.unique()
    return targets


def _average(values: Tensor, targets: Tensor) -> Tensor:
    index = targets[:, : values.shape[1]].view(*values.shape[:2], *[1] * (values.ndim - 2))
    return values.scatter_reduce(1, index.expand_as(values), values, 'mean', include_self=False)

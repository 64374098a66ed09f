"""Ways to give the LLM fewer tokens, after the adapter. They change the answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from hopmm.errors import UserError
from hopmm.registry import REDUCERS
from hopmm.structures import Frame, Tokens, View
from hopmm.structures.tokens import flatten_maps
from hopmm.structures.transfer import derive, mirrored, on_host, to_device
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
        mask = derive(torch.logical_and, visual.mask, mirrored(keeps, visual.mask.device))
        return replace(visual, mask=mask)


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
        device, is_real, is_guided = visual.mask.device, on_host(visual.mask), on_host(guide.mask)
        alike = defaultdict(list)  # rows of one shape are merged together; most batches have one
        for row, grid in enumerate(visual.grids or ()):
            shown = is_real[row, : grid[0] * grid[1]].nonzero().flatten().tolist()
            # Where a probe has masked the hint, the tokens guide themselves.
            guide_grid = guide.grids[row] if is_guided[row].any() else None
            alike[grid, guide_grid, tuple(shown)].append(row)
        places = torch.arange(visual.mask.shape[1], device=device)
        targets = places.repeat(len(frames), 1)  # (F, T): the token that each is merged into
        for (grid, guide_grid, kept), rows in alike.items():
            source, cells = guide if guide_grid else visual, to_device(kept, device)
            maps = adaptive_avg_pool2d(source.take(rows).maps().detach().float(), grid)
            clusters = _cluster(flatten_maps(maps)[:, cells], max(round(self.keep * len(kept)), 1))
            targets[to_device(rows, device)[:, None], cells] = cells[clusters]
        side = None if visual.side is None else _average(visual.side, targets)
        mask = visual.mask & (targets == places)
        return replace(visual, values=_average(visual.values, targets), mask=mask, side=side)


def _cluster(features: Tensor, count: int) -> Tensor:
    """From (B, N, D) to (B, N): for each token, the one of `count` that stands for it.

    Each round matches the odd ones to the even, and merges the best half of those pairs.
    """
    sums = normalize(features, dim=-1)
    rows = torch.arange(len(sums), device=sums.device)[:, None]
    tokens = targets = left = torch.arange(sums.shape[1], device=sums.device).repeat(len(sums), 1)
    while left.shape[1] > count:
        stay, may_go = left[:, 0::2], left[:, 1::2]
        with torch.autocast(sums.device.type, enabled=False):
            likeness = (
                normalize(sums[rows, may_go], dim=-1) @ normalize(sums[rows, stay], dim=-1).mT
            )
        best, match = likeness.max(dim=-1)
        merged = min(left.shape[1] - count, -(-may_go.shape[1] // 2))
        pairs = best.topk(merged).indices
        gone, into = may_go[rows, pairs], stay[rows, match[rows, pairs]]
        sums.scatter_add_(1, into[..., None].expand(-1, -1, sums.shape[2]), sums[rows, gone])
        targets = tokens.scatter(1, gone, into).gather(1, targets)
        # A sort, since the size of a selection by mask would be read back from the device.
        left = (targets != tokens).byte().argsort(stable=True)[:, : left.shape[1] - merged]
    return targets


def _average(values: Tensor, targets: Tensor) -> Tensor:
    index = targets[:, : values.shape[1]].view(*values.shape[:2], *[1] * (values.ndim - 2))
    return values.scatter_reduce(1, index.expand_as(values), values, 'mean', include_self=False)

"""Reducers give the LLM fewer visual tokens. They run after the adapter, and change the answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from hopmm.errors import UserError
from hopmm.registry import REDUCERS
from hopmm.structures import Frame, Tokens, View
from hopmm.structures.tokens import derive, flatten_maps, mirrored, on_host, to_device
from hopmm.structures.view import cells_in


class Reducer(nn.Module):
    """The base class of reducers, which mask out tokens and leave the others in place.

    Implement `forward`, and register the class in `REDUCERS`. A constructor gets the injected
    arguments that it names, such as `hint_widths`, the width of each fused hint by name.

    Examples:
        >>> from dataclasses import replace
        >>> import torch
        >>> from hopmm.models import Reducer
        >>> from hopmm.structures import Frame, Tokens, View
        >>> class EveryOther(Reducer):
        ...     def forward(self, visual, hints, frames, view):
        ...         mask = visual.mask.clone()
        ...         mask[:, 1::2] = False
        ...         return replace(visual, mask=mask)
        >>> visual = Tokens.dense(torch.zeros(1, 4, 8))
        >>> EveryOther()(visual, {}, [Frame.blank()], View('pad', 64, 32)).mask.tolist()
        [[True, False, True, False]]
    """

    def forward(
        self, visual: Tokens, hints: Mapping[str, Tokens], frames: Sequence[Frame], view: View
    ) -> Tokens:
        """Chooses the tokens that the LLM gets.

        Args:
            visual: The adapter's output, `(F, T, D)`.
            hints: Each fused hint's tokens by name, before the fusion's projection.
            frames: The F frames.
            view: The encoder's view.

        Returns:
            Tokens of the same shape, with the dropped ones masked out.
        """
        raise NotImplementedError


@REDUCERS.register_module()
class DropPadding(Reducer):
    """Drops the tokens that cover only the padding that the encoder's view adds to a frame."""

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
    """Drops the padding, and then averages the tokens whose hint features are most similar.

    Args:
        hint_widths: The width of each fused hint, by name. Injected.
        keep: The fraction of a frame's tokens to keep, not counting the padding.
        hint: The name of the hint that measures similarity. Its tokens must form a grid.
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
            # If `without_hints` has masked the hint, similarity comes from the visual tokens.
            guide_grid = guide.grids[row] if is_guided[row].any() else None
            alike[grid, guide_grid, tuple(shown)].append(row)
        positions = torch.arange(visual.mask.shape[1], device=device)
        targets = positions.repeat(len(frames), 1)  # (F, T): the token that each is merged into
        for (grid, guide_grid, kept), rows in alike.items():
            source, cells = guide if guide_grid else visual, to_device(kept, device)
            maps = adaptive_avg_pool2d(source.take(rows).maps().detach().float(), grid)
            clusters = _cluster(flatten_maps(maps)[:, cells], max(round(self.keep * len(kept)), 1))
            targets[to_device(rows, device)[:, None], cells] = cells[clusters]
        deepstack = None if visual.side is None else _average(visual.side, targets)
        mask = visual.mask & (targets == positions)
        return replace(visual, values=_average(visual.values, targets), mask=mask, side=deepstack)


def _cluster(features: Tensor, count: int) -> Tensor:
    """Groups `(B, N, D)` features into `count` clusters, and returns `(B, N)` representatives.

    This is bipartite matching. Each round matches the tokens at odd positions to those at even
    positions, and merges the most similar half of the pairs.
    """
    sums = normalize(features, dim=-1)
    rows = torch.arange(len(sums), device=sums.device)[:, None]
    tokens = targets = left = torch.arange(sums.shape[1], device=sums.device).repeat(len(sums), 1)
    while left.shape[1] > count:
        stay, may_go = left[:, 0::2], left[:, 1::2]
        with torch.autocast(sums.device.type, enabled=False):
            similarity = (
                normalize(sums[rows, may_go], dim=-1) @ normalize(sums[rows, stay], dim=-1).mT
            )
        best, match = similarity.max(dim=-1)
        merged = min(left.shape[1] - count, -(-may_go.shape[1] // 2))
        pairs = best.topk(merged).indices
        gone, into = may_go[rows, pairs], stay[rows, match[rows, pairs]]
        sums.scatter_add_(1, into[..., None].expand(-1, -1, sums.shape[2]), sums[rows, gone])
        targets = tokens.scatter(1, gone, into).gather(1, targets)
        # Sorting avoids boolean indexing, which would sync with the GPU.
        left = (targets != tokens).byte().argsort(stable=True)[:, : left.shape[1] - merged]
    return targets


def _average(values: Tensor, targets: Tensor) -> Tensor:
    index = targets[:, : values.shape[1]].view(*values.shape[:2], *[1] * (values.ndim - 2))
    return values.scatter_reduce(1, index.expand_as(values), values, 'mean', include_self=False)

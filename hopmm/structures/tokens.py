from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Features = dict[str, Tensor]
"""What the frozen half of an encoder or a hint returns: named tensors, one row a frame."""


@dataclass(frozen=True)
class Tokens:
    """Rows of tokens, padded to one length."""

    values: Tensor
    """(rows, length, width)"""
    mask: Tensor
    """(rows, length), True for real tokens."""
    grids: Sequence[tuple[int, int]] | None = None
    """Each row's (height, width), if its first height x width tokens are patches, row by row."""
    side: Tensor | None = None
    """(rows, patches, layers, width): deeper features of the patches, which pass the fusion by."""
    originals: Sequence[int] | None = None
    """For each row, the first of the rows that are copies of one another, if that is known."""

    @classmethod
    def dense(cls, values: Tensor, grids: Sequence[tuple[int, int]] | None = None) -> 'Tokens':
        """Tokens without padding."""
        return cls(values, values.new_ones(values.shape[:2], dtype=torch.bool), grids)

    @classmethod
    def patches(
        cls, values: Tensor, grids: Sequence[tuple[int, int]], side: Tensor | None = None
    ) -> 'Tokens':
        """Patches alone, padded behind each grid that is smaller than the largest."""
        counts = torch.tensor([height * width for height, width in grids], device=values.device)
        mask = torch.arange(values.shape[1], device=values.device) < counts[:, None]
        return cls(values, mask, grids, side)

    @classmethod
    def join(cls, parts: Sequence['Tokens']) -> 'Tokens':
        """Lays the parts end to end in each row. The first one's grid stays in front."""
        values = torch.cat([part.values for part in parts], dim=1)
        return replace(parts[0], values=values, mask=torch.cat([p.mask for p in parts], dim=1))

    def masked_out(self) -> 'Tokens':
        """The same values, all as padding."""
        return replace(self, mask=torch.zeros_like(self.mask))

    def take(self, rows: Sequence[int]) -> 'Tokens':
        grids = None if self.grids is None else [self.grids[row] for row in rows]
        side = None if self.side is None else self.side[list(rows)]
        return Tokens(self.values[list(rows)], self.mask[list(rows)], grids, side)

    def off_grid(self) -> 'Tokens':
        """What lies behind the largest grid."""
        count = max((height * width for height, width in self.grids or ()), default=0)
        return Tokens(self.values[:, count:], self.mask[:, count:])

    def maps(self) -> Tensor:
        """The patches as (rows, width, grid height, grid width). The rows must share one grid."""
        ((height, width),) = set(self.grids or ())
        return self.values[:, : height * width].transpose(1, 2).unflatten(2, (height, width))


def flatten_maps(maps: Tensor) -> Tensor:
    """From (rows, width, grid height, grid width) to (rows, patches, width)."""
    return maps.flatten(2).transpose(1, 2)

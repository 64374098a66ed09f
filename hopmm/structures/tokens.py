from collections.abc import Sequence
from dataclasses import dataclass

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

    @classmethod
    def dense(cls, values: Tensor, grids: Sequence[tuple[int, int]] | None = None) -> 'Tokens':
        """Tokens without padding."""
        return cls(values, values.new_ones(values.shape[:2], dtype=torch.bool), grids)

    @classmethod
    def join(cls, parts: Sequence['Tokens']) -> 'Tokens':
        """Lays the parts end to end in each row. The first one's grid stays in front."""
        values = torch.cat([part.values for part in parts], dim=1)
        return cls(values, torch.cat([part.mask for part in parts], dim=1), parts[0].grids)

    def masked_out(self) -> 'Tokens':
        """The same values, all as padding."""
        return Tokens(self.values, torch.zeros_like(self.mask), self.grids)

    def take(self, rows: Sequence[int]) -> 'Tokens':
        grids = None if self.grids is None else [self.grids[row] for row in rows]
        return Tokens(self.values[list(rows)], self.mask[list(rows)], grids)

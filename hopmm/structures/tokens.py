from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hopmm.errors import UserError
from hopmm.structures.transfer import derive, host_copy, length_mask, mirrored, select_rows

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
    losses: Mapping[str, Tensor] = field(default_factory=dict)
    """The part's own losses, each of shape (rows,), under the names in its `aux_loss_weights`."""
    details: Sequence[Any] | None = None
    """For each row, what the parts of a `base` need beside the values; or a hint's words."""

    def __post_init__(self) -> None:
        for name, loss in self.losses.items():
            if getattr(loss, 'shape', None) != self.mask.shape[:1]:
                raise UserError(
                    f'the loss {name!r} must be a tensor with one value for each of the '
                    f'{len(self.mask)} rows; leave the mean over them to hopmm'
                )

    @classmethod
    def dense(cls, values: Tensor, grids: Sequence[tuple[int, int]] | None = None) -> 'Tokens':
        """Tokens without padding."""
        return cls(
            values, mirrored(torch.ones(values.shape[:2], dtype=torch.bool), values.device), grids
        )

    @classmethod
    def patches(
        cls, values: Tensor, grids: Sequence[tuple[int, int]], side: Tensor | None = None
    ) -> 'Tokens':
        """Patches alone, padded behind each grid that is smaller than the largest."""
        counts = torch.tensor([height * width for height, width in grids])
        return cls(values, length_mask(counts, values), grids, side)

    @classmethod
    def join(cls, parts: Sequence['Tokens']) -> 'Tokens':
        """Lays the parts end to end in each row. The first one's grid stays in front."""
        values = torch.cat([part.values for part in parts], dim=1)
        mask = derive(lambda *masks: torch.cat(masks, dim=1), *(part.mask for part in parts))
        return replace(parts[0], values=values, mask=mask)

    @property
    def is_known_dense(self) -> bool:
        """Whether the host knows that there is no padding. It never reads the device."""
        mask = host_copy(self.mask)
        return mask is not None and bool(mask.all())

    def masked_out(self) -> 'Tokens':
        """The same values, all as padding."""
        nothing = torch.zeros(self.mask.shape, dtype=torch.bool)
        return replace(self, mask=mirrored(nothing, self.mask.device))

    def only_rows(self, rows: Sequence[int]) -> 'Tokens':
        """The same values, with the other rows as padding."""
        is_kept = torch.zeros(len(self.mask), 1, dtype=torch.bool)
        is_kept[list(rows)] = True
        mask = derive(torch.logical_and, self.mask, mirrored(is_kept, self.mask.device))
        return replace(self, mask=mask)

    def take(self, rows: Sequence[int]) -> 'Tokens':
        grids = None if self.grids is None else [self.grids[row] for row in rows]
        side = None if self.side is None else select_rows(self.side, rows)
        mask = derive(lambda mask: select_rows(mask, rows), self.mask)
        losses = {name: select_rows(loss, rows) for name, loss in self.losses.items()}
        details = None if self.details is None else [self.details[row] for row in rows]
        values = select_rows(self.values, rows)
        return Tokens(values, mask, grids, side, losses=losses, details=details)

    def off_grid(self) -> 'Tokens':
        """What lies behind the largest grid."""
        count = max((height * width for height, width in self.grids or ()), default=0)
        return Tokens(self.values[:, count:], derive(lambda mask: mask[:, count:], self.mask))

    def maps(self) -> Tensor:
        """The patches as (rows, width, grid height, grid width). The rows must share one grid."""
        if not self.grids:
            raise UserError("a part needs the frame's patches as a grid, and these form none")
        ((height, width),) = set(self.grids)
        return self.values[:, : height * width].transpose(1, 2).unflatten(2, (height, width))


def flatten_maps(maps: Tensor) -> Tensor:
    """From (rows, width, grid height, grid width) to (rows, patches, width)."""
    return maps.flatten(2).transpose(1, 2)

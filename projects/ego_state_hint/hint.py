import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hopmm.errors import HopmmWarning, UserError
from hopmm.models import Hint
from hopmm.readers.values import is_blank, spelt_list
from hopmm.registry import HINTS
from hopmm.structures import Clip, Context, Features, Tokens

_OCTAVES = 6


@HINTS.register_module()
class EgoStateHint(Hint):
    """Makes one token for each table column in `scales`. An empty cell gives no token.

    Args:
        scales: Maps each column's name to a typical large value, by which the column is divided.
        width: The width of the tokens.
    """

    reads = ('fields', 'clips')

    def __init__(self, scales: Mapping[str, float], width: int = 64) -> None:
        super().__init__()
        if not scales or not all(scale > 0 for scale in scales.values()):
            raise UserError('scales must give each column a number above 0, as in dict(speed=30)')
        self.scales = dict(sorted(scales.items()))
        self.out_width = width
        self.embed = nn.ModuleList(nn.Linear(1 + 2 * _OCTAVES, width) for _ in scales)

    def forward(self, features: Features, context: Context) -> Tokens:
        rows = [
            [_read(fields, name, clip) / scale for name, scale in self.scales.items()]
            for fields, clip in zip(context.fields, context.clips, strict=True)
        ]
        states = torch.tensor(rows, device=context.device)  # (F, columns), NaN if unknown
        known = states.nan_to_num()[..., None]
        # Fourier features let a linear layer resolve small differences as well as large ones.
        angles = known * math.pi * 2 ** torch.arange(_OCTAVES, device=context.device)
        waves = torch.cat([known, angles.sin(), angles.cos()], dim=-1).to(next(self.parameters()))
        tokens = [layer(waves[:, n]) for n, layer in enumerate(self.embed)]
        return Tokens(torch.stack(tokens, dim=1), ~states.isnan())


def _read(fields: Mapping[str, Any], name: str, clip: Clip) -> float:
    """Returns this frame's value, or NaN. A cell holds one number, or a list with one per frame."""
    if not fields:  # as in a text-only row, or a question without --field
        warnings.warn(f'no "{name}" is given, so EgoStateHint masks it', HopmmWarning, stacklevel=1)
        return math.nan
    if name not in fields:
        raise UserError(
            f'EgoStateHint needs the column "{name}", empty where it is not known; '
            f'the row has {", ".join(fields)}'
        )
    cell = spelt_list(fields[name]) or fields[name]
    if isinstance(cell, list | tuple):
        if len(cell) != len(clip.frames):
            raise UserError(f'"{name}" has {len(cell)} values for {len(clip.frames)} frames')
        cell = cell[clip.position]
    if is_blank(cell):
        return math.nan
    try:
        if math.isfinite(value := float(cell)):
            return value
    except (TypeError, ValueError):
        pass
    raise UserError(f'"{name}" must be a number such as 12.5, not {cell!r:.60}')

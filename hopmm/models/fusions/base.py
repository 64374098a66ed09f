from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from hopmm.errors import UserError
from hopmm.structures import Tokens


class Fusion(nn.Module):
    """Mixes any number of named hints into the visual tokens. Registered in `FUSIONS`.

    It is told both arguments, and projects each hint of another width to P's. Write `fuse`.
    """

    appends_tokens = False
    """Whether it returns more tokens than P has."""
    needs_hints = False

    def __init__(self, visual_width: int, hint_widths: Mapping[str, int]) -> None:
        super().__init__()
        if self.needs_hints and not hint_widths:
            raise UserError(f'{type(self).__name__} needs a hint; for a baseline set it to None')
        self.projections = nn.ModuleDict(
            {
                name: nn.Identity() if width == visual_width else nn.Linear(width, visual_width)
                for name, width in hint_widths.items()
            }
        )

    def forward(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        projected = {}
        for name, hint in hints.items():
            values = hint.values.to(visual.values.dtype)
            # Zeroed, because a NaN in the padding would survive a weight of zero.
            values = values if hint.is_known_dense else values.masked_fill(~hint.mask[..., None], 0)
            projected[name] = replace(hint, values=self.projections[name](values))
        return self.fuse(visual, projected)

    def fuse(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        """All tokens have P's width here, and one row a frame."""
        raise NotImplementedError

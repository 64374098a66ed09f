from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from hopmm.errors import UserError
from hopmm.structures import Tokens


class Fusion(nn.Module):
    """The base class of fusions, which mix any number of hints into each frame's visual tokens.

    Implement `fuse`, and register the class in `FUSIONS`. The base class first projects each hint
    to the encoder's width, if its own width differs.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.

    Examples:
        >>> from dataclasses import replace
        >>> import torch
        >>> from hopmm.models import Fusion
        >>> from hopmm.structures import Tokens
        >>> class AddMean(Fusion):
        ...     needs_hints = True
        ...
        ...     def fuse(self, visual, hints):
        ...         joined = Tokens.join(list(hints.values()))
        ...         mask = joined.mask[..., None]
        ...         mean = (joined.values * mask).sum(1) / mask.sum(1).clamp(min=1)  # (F, D)
        ...         return replace(visual, values=visual.values + mean[:, None])
        >>> fusion = AddMean(visual_width=16, hint_widths=dict(depth=4))
        >>> visual, depth = Tokens.dense(torch.zeros(2, 9, 16)), Tokens.dense(torch.ones(2, 3, 4))
        >>> fusion(visual, dict(depth=depth)).values.shape
        torch.Size([2, 9, 16])
    """

    appends_tokens = False
    """Whether the fusion returns extra tokens after the visual ones."""
    needs_hints = False
    """Whether building the fusion without any hint is an error."""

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
        """Projects the hints to the encoder's width, and calls `fuse`."""
        projected = {}
        for name, hint in hints.items():
            values = hint.values.to(visual.values.dtype)
            # Zeroed, because a NaN in the padding would survive a weight of zero.
            values = values if hint.is_known_dense else values.masked_fill(~hint.mask[..., None], 0)
            projected[name] = replace(hint, values=self.projections[name](values))
        return self.fuse(visual, projected)

    def fuse(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        """Mixes the hints into the visual tokens.

        Args:
            visual: The encoder's tokens, `(F, T, D)`.
            hints: Each hint's tokens by name, already projected to the width D. Their lengths
                differ, and their padding must not affect the result.

        Returns:
            The fused tokens, `(F, T, D)`, or more than T of them with `appends_tokens`.
        """
        raise NotImplementedError

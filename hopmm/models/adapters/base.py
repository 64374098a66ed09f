from torch import nn

from hopmm.models.adapters.pairing import check_pairing
from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.structures import Tokens


class Adapter(nn.Module):
    """The base class of adapters, or projectors, which map the fused tokens to the LLM's width.

    Implement `forward`, and register the class in `ADAPTERS`. A constructor gets the injected
    arguments that it names:

    - `visual_width`: the width of the encoder's tokens.
    - `text_width`: the width of the LLM's embeddings.
    - `side_layers`: how many layers of DeepStack features the encoder gives.
    - `off_grid_tokens`: whether the fusion appends tokens after the patches.

    Examples:
        >>> from dataclasses import replace
        >>> import torch
        >>> from hopmm.models import Adapter
        >>> from hopmm.structures import Tokens
        >>> class LinearAdapter(Adapter):
        ...     def __init__(self, visual_width, text_width):
        ...         super().__init__()
        ...         self.linear = torch.nn.Linear(visual_width, text_width)
        ...
        ...     def forward(self, visual):
        ...         return replace(visual, values=self.linear(visual.values), side=None)
        >>> LinearAdapter(16, 48)(Tokens.dense(torch.zeros(2, 9, 16))).values.shape
        torch.Size([2, 9, 48])
    """

    allow_mismatch = True
    """If False, pretrained weights need the encoder and the LLM that they were trained with."""

    def forward(self, visual: Tokens) -> Tokens:
        """Maps the fused tokens to the LLM's input embeddings.

        Args:
            visual: The fused tokens, `(F, T, visual_width)`.

        Returns:
            Tokens of width `text_width` for the same F frames. Their number may differ from T.
        """
        raise NotImplementedError

    def check_neighbours(self, encoder: nn.Module, llm: nn.Module) -> None:
        """Raises `UserError` if the pretrained weights were made for another encoder or LLM."""
        if not self.allow_mismatch:
            for source in {part.source for part in pretrained_parts(self).values() if part.source}:
                check_pairing(source, encoder, llm)

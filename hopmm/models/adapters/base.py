from torch import nn

from hopmm.models.adapters.pairing import check_pairing
from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.structures import Tokens


class Adapter(nn.Module):
    """Turns the fused tokens into the LLM's input. Registered in `ADAPTERS`.

    A constructor is told what it names of `visual_width`, `text_width`, `side_layers` (see
    `Encoder`) and `off_grid_tokens` (whether the fusion appends tokens behind the patches).
    """

    allow_mismatch = True
    """If False, its pretrained weights go only with the encoder and LLM that they were made for."""

    def forward(self, visual: Tokens) -> Tokens:
        raise NotImplementedError

    def check_neighbours(self, encoder: nn.Module, llm: nn.Module) -> None:
        if not self.allow_mismatch:
            for source in {part.source for part in pretrained_parts(self).values() if part.source}:
                check_pairing(source, encoder, llm)

from torch import nn

from hopmm.structures import Tokens


class Adapter(nn.Module):
    """Turns the fused tokens into the LLM's input. Registered in `ADAPTERS`.

    A constructor is told what it names of `visual_width`, `text_width` and `off_grid_tokens`
    (whether the fusion appends tokens behind the patches).
    """

    def forward(self, visual: Tokens) -> Tokens:
        raise NotImplementedError

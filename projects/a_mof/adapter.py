from dataclasses import replace
from typing import Any

from hopmm import UserError
from hopmm.models import MLPAdapter
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens


@ADAPTERS.register_module()
class AMoFAdapter(MLPAdapter):
    """Passes the visual tokens and a second grid through separate MLPs, and mixes the results.

    The second grid is a hint that `Concatenation` has appended to the visual tokens.

    Args:
        visual_width: The encoder's width, which is injected.
        text_width: The LLM's width, which is injected.
        ratio: The weight of the second grid in the mix.
        **options: The arguments of `MLPAdapter`.
    """

    def __init__(
        self, visual_width: int, text_width: int, ratio: float = 0.5, **options: Any
    ) -> None:
        super().__init__(visual_width, text_width, **options)
        if not 0 <= ratio <= 1:
            raise UserError(f'ratio must be from 0 to 1, not {ratio}')
        self.ratio = ratio
        self.second = MLPAdapter(visual_width, text_width, None, self.pool_to)

    def forward(self, visual: Tokens) -> Tokens:
        second = replace(visual.off_grid(), grids=visual.grids)
        count = visual.values.shape[1] - second.values.shape[1]
        if second.values.shape[1] != count:
            raise UserError("AMoFAdapter needs Concatenation, and one hint on the encoder's grid")
        first = super().forward(Tokens(visual.values[:, :count], second.mask, visual.grids))
        mixed = (1 - self.ratio) * first.values + self.ratio * self.second(second).values
        return replace(first, values=mixed)

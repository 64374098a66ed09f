from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hopmm.errors import UserError, require_positive_int
from hopmm.models.adapters.base import Adapter
from hopmm.models.pretrained.hub import QWEN3_VL
from hopmm.models.pretrained.modules import Pretrained
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens

_LAYOUTS = ({'model.visual.merger.': 'main.', 'model.visual.deepstack_merger_list.': 'side.'},)


@ADAPTERS.register_module()
class PatchMergerAdapter(Adapter):
    """Qwen3-VL's mergers: each square of patches becomes one token, and so do its side features.

    Args:
        merge_size: The square's side.
        allow_mismatch: See `Adapter`.
    """

    def __init__(
        self,
        visual_width: int,
        text_width: int,
        side_layers: int = 0,
        off_grid_tokens: bool = False,
        pretrained: str | None = QWEN3_VL,
        merge_size: int = 2,
        allow_mismatch: bool = False,
    ) -> None:
        super().__init__()
        require_positive_int('merge_size', merge_size)
        square_width = visual_width * merge_size**2

        def merger(norm_width: int) -> nn.Module:
            layers: OrderedDict[str, nn.Module] = OrderedDict(
                split=nn.Unflatten(1, (-1, norm_width)),
                norm=nn.LayerNorm(norm_width, eps=1e-6),
                join=nn.Flatten(),
                linear_fc1=nn.Linear(square_width, square_width),
                activation=nn.GELU(),
                linear_fc2=nn.Linear(square_width, text_width),
            )
            return nn.Sequential(layers)

        # The main one normalises each patch, and the others the whole square.
        side = nn.ModuleList(merger(square_width) for _ in range(side_layers))
        mergers = nn.ModuleDict({'main': merger(visual_width), 'side': side})
        self.mergers = Pretrained(mergers, pretrained, _LAYOUTS, others=VLM_PARTS)
        self.off_grid = nn.Linear(visual_width, text_width) if off_grid_tokens else None
        self.merge_size = merge_size
        self.allow_mismatch = allow_mismatch

    def forward(self, visual: Tokens) -> Tokens:
        self.mergers.require_loaded()
        size, mergers = self.merge_size, self.mergers.model
        if not visual.grids or any(length % size for grid in visual.grids for length in grid):
            raise UserError(f'model.adapter needs grids that {size} divides, not {visual.grids}')
        grids = [(height // size, width // size) for height, width in visual.grids]
        side = None
        if visual.side is not None:
            layers = zip(mergers['side'], visual.side.unbind(2), strict=True)
            side = torch.stack([self._merge(*layer, grids) for layer in layers], dim=2)
        patches = Tokens.patches(self._merge(mergers['main'], visual.values, grids), grids, side)
        if self.off_grid is None:
            return patches
        appended = visual.off_grid()
        return Tokens.join([patches, Tokens(self.off_grid(appended.values), appended.mask)])

    def _merge(self, merger: nn.Module, values: Tensor, grids: list[tuple[int, int]]) -> Tensor:
        size = self.merge_size
        squares = [
            row[: height * width * size**2].reshape(height, size, width, -1).transpose(1, 2)
            for row, (height, width) in zip(values, grids, strict=True)
        ]
        merged = merger(torch.cat([square.flatten(2).flatten(0, 1) for square in squares]))
        return pad_sequence(list(merged.split([h * w for h, w in grids])), batch_first=True)

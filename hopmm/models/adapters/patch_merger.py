from collections import OrderedDict

import torch
from torch import Tensor, nn

from hopmm.errors import UserError, require_positive_int
from hopmm.models.adapters.base import Adapter
from hopmm.models.pretrained.hub import QWEN3_VL
from hopmm.models.pretrained.modules import Pretrained
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens
from hopmm.structures.transfer import to_device

_LAYOUTS = ({'model.visual.merger.': 'main.', 'model.visual.deepstack_merger_list.': 'side.'},)


@ADAPTERS.register_module()
class PatchMergerAdapter(Adapter):
    """Qwen3-VL's patch mergers, which turn each square of patches into one token.

    Each layer of DeepStack features has a merger of its own.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        text_width: The width of the LLM's embeddings. Injected.
        side_layers: How many layers of DeepStack features the encoder gives. Injected.
        off_grid_tokens: Whether the fusion appends tokens after the patches. These get a new linear
            projection of their own. Injected.
        pretrained: The hub name or folder of a Qwen3-VL checkpoint. None gives random weights.
        merge_size: The side of a square, in patches.
        allow_mismatch: Whether to accept an encoder or an LLM that the pretrained weights were not
            trained with.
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

        # The main merger normalises each patch, and the DeepStack mergers the whole square.
        deepstack = nn.ModuleList(merger(square_width) for _ in range(side_layers))
        mergers = nn.ModuleDict({'main': merger(visual_width), 'side': deepstack})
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
        squares = _Squares(grids, size, visual.values.device)
        deepstack = None
        if visual.side is not None:
            layers = zip(mergers['side'], visual.side.unbind(2), strict=True)
            deepstack = torch.stack([squares.merge(*layer) for layer in layers], dim=2)
        patches = Tokens.patches(squares.merge(mergers['main'], visual.values), grids, deepstack)
        if self.off_grid is None:
            return patches
        appended = visual.off_grid()
        return Tokens.join([patches, Tokens(self.off_grid(appended.values), appended.mask)])


class _Squares:
    """Indexes the merge squares of all frames, so that one gather handles grids of any sizes."""

    def __init__(self, grids: list[tuple[int, int]], size: int, device: torch.device) -> None:
        patches = [
            torch.arange(height * width * size**2).view(height, size, width, size).transpose(1, 2)
            for height, width in grids
        ]
        counts = torch.tensor([height * width for height, width in grids])
        self.shape = len(grids), int(counts.max())
        is_square = torch.arange(self.shape[1]) < counts[:, None]
        self.rows, self.columns = to_device(is_square.nonzero(), device).unbind(1)  # (N,) each
        self.patches = to_device(torch.cat([each.reshape(-1, size**2) for each in patches]), device)

    def merge(self, merger: nn.Module, values: Tensor) -> Tensor:
        """Merges `(F, patches, D)` into `(F, squares, text_width)`, padded with zeros."""
        merged = merger(values[self.rows[:, None], self.patches].flatten(1))  # (N, width)
        padded = merged.new_zeros(*self.shape, merged.shape[1])
        return padded.index_put((self.rows, self.columns), merged)

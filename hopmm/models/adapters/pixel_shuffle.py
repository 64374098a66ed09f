from torch import nn

from hopmm.errors import UserError, require_positive_int
from hopmm.models.adapters.base import Adapter
from hopmm.models.pretrained.hub import SMOLVLM, read_config
from hopmm.models.pretrained.modules import Pretrained
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens

_LAYOUTS = ({'model.connector.modality_projection.proj.': ''},)


@ADAPTERS.register_module()
class PixelShuffleAdapter(Adapter):
    """SmolVLM's connector: a pixel shuffle and a linear layer make one token of each patch square.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        text_width: The width of the LLM's embeddings. Injected.
        off_grid_tokens: Whether the fusion appends tokens after the patches. These get a new linear
            projection of their own. Injected.
        pretrained: The hub name or folder of a SmolVLM checkpoint. None gives random weights, and
            needs `scale_factor`.
        scale_factor: The side of a square, in patches. By default, that of `pretrained`.
        allow_mismatch: Whether to accept an encoder or an LLM that the pretrained weights were not
            trained with.
    """

    def __init__(
        self,
        visual_width: int,
        text_width: int,
        off_grid_tokens: bool = False,
        pretrained: str | None = SMOLVLM,
        scale_factor: int | None = None,
        allow_mismatch: bool = False,
    ) -> None:
        super().__init__()
        if scale_factor is None and pretrained is not None:
            scale_factor = getattr(read_config(pretrained), 'scale_factor', None)
        if scale_factor is None:
            raise UserError('give a SmolVLM as `pretrained`, or `scale_factor`')
        require_positive_int('scale_factor', scale_factor)
        self.scale_factor = scale_factor
        self.settings_from_files = {'scale_factor': scale_factor}  # for an export
        projection = nn.Linear(visual_width * scale_factor**2, text_width, bias=False)
        self.projector = Pretrained(projection, pretrained, _LAYOUTS, others=VLM_PARTS)
        self.allow_mismatch = allow_mismatch
        self.off_grid = nn.Linear(visual_width, text_width) if off_grid_tokens else None

    def forward(self, visual: Tokens) -> Tokens:
        grids, scale = set(visual.grids or ()), self.scale_factor
        if len(grids) != 1 or any(length % scale for grid in grids for length in grid):
            raise UserError(
                f'model.adapter needs one grid that scale_factor {scale} divides, '
                f'and the encoder gives {sorted(grids)}'
            )
        ((height, width),) = grids
        rows, count = len(visual.values), height * width
        squares = visual.values[:, :count].reshape(rows, height // scale, scale, width // scale, -1)
        merged = squares.transpose(2, 3).reshape(rows, count // scale**2, -1)
        patches = Tokens.dense(self.projector(merged), [(height // scale, width // scale)] * rows)
        if self.off_grid is None:
            return patches
        appended = visual.off_grid()
        return Tokens.join([patches, Tokens(self.off_grid(appended.values), appended.mask)])

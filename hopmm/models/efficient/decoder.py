from torch import Tensor, nn

from hopmm.compat.openmmlab import import_toolbox
from hopmm.errors import UserError
from hopmm.registry import MODELS
from hopmm.structures.tokens import flatten_maps


@MODELS.register_module()
class AffinityDecoder(nn.Module):
    """ViT layers that turn the encoder's patches into a teacher's. The defaults are the paper's.

    Args:
        num_layers: 0 makes it one linear map, the least that a decoder has to beat.
    """

    def __init__(
        self,
        visual_width: int,
        out_width: int,
        width: int = 512,
        num_layers: int = 4,
        num_heads: int = 8,
    ) -> None:
        super().__init__()
        if width % num_heads or width % 4:
            raise UserError(f'width {width} must be a multiple of 4 and of num_heads {num_heads}')
        toolbox = import_toolbox('mmpretrain')
        layer = toolbox.backbones.vision_transformer.TransformerEncoderLayer
        self.out_width = out_width
        self.embed = nn.Linear(visual_width, width) if num_layers else None
        self.layers = nn.Sequential(
            *(layer(width, num_heads, 4 * width) for _ in range(num_layers))
        )
        self.norm = nn.LayerNorm(width) if num_layers else nn.Identity()
        self.output = nn.Linear(width if num_layers else visual_width, out_width)

    def forward(self, maps: Tensor) -> Tensor:
        """From (frames, width, grid height, grid width) to (frames, patches, `out_width`)."""
        tokens = flatten_maps(maps).to(self.output.weight.dtype)
        if self.embed is not None:
            sincos = import_toolbox('mmpretrain').utils.build_2d_sincos_position_embedding
            places = sincos(tuple(maps.shape[2:]), self.embed.out_features)
            tokens = self.layers(self.embed(tokens) + places.to(tokens))
        return self.output(self.norm(tokens))

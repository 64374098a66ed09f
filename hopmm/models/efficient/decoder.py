from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.registry import MODELS
from hopmm.structures.tokens import flatten_maps
from hopmm.utils.compat.openmmlab import import_toolbox


@MODELS.register_module()
class AffinityDecoder(nn.Module):
    """A small ViT that predicts a teacher's patch tokens from the encoder's.

    The default sizes are the paper's. Two additions help a short run. Each patch is normalised
    first, since a few of SigLIP's have eight times the norm of the rest. And a depthwise
    convolution before each layer mixes neighbouring patches, which attention would be slow to
    learn.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        out_width: The width of the teacher's tokens. Injected.
        width: The hidden width.
        num_layers: The number of transformer layers. 0 gives one linear map, as a baseline.
        num_heads: The number of attention heads. It must divide `width`.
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
        if width % num_heads:
            raise UserError(f'width {width} is no multiple of num_heads {num_heads}')
        toolbox = import_toolbox('mmpretrain')
        layer = toolbox.backbones.vision_transformer.TransformerEncoderLayer
        self.out_width = out_width
        self.embed = (
            nn.Sequential(nn.LayerNorm(visual_width), nn.Linear(visual_width, width))
            if num_layers
            else nn.Identity()
        )
        self.neighbours = nn.ModuleList(
            nn.Conv2d(width, width, 5, padding=2, groups=width) for _ in range(num_layers)
        )
        self.layers = nn.ModuleList(layer(width, num_heads, 4 * width) for _ in range(num_layers))
        self.norm = nn.LayerNorm(width) if num_layers else nn.Identity()
        self.output = nn.Linear(width if num_layers else visual_width, out_width)

    def forward(self, maps: Tensor) -> Tensor:
        """Maps the encoder's `(F, visual_width, H, W)` maps to `(F, H * W, out_width)` tokens."""
        tokens = self.embed(flatten_maps(maps).to(self.output.weight.dtype))
        for neighbours, layer in zip(self.neighbours, self.layers, strict=True):
            around = neighbours(tokens.transpose(1, 2).unflatten(2, maps.shape[2:]))
            tokens = layer(tokens + flatten_maps(around))
        return self.output(self.norm(tokens))

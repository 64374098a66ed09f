import torch
from torch import nn
from torch.nn.functional import adaptive_max_pool2d

from hopmm.models import Hint
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, InView, Rendering, Tokens, View


@HINTS.register_module()
class ColourHint(Hint):
    """Makes one token per region of a frame, from its purest red, green and blue.

    Max pooling keeps a small light visible.

    Args:
        cells: The number of regions along each side.
        width: The width of the tokens.
    """

    reads = ('frames',)

    def __init__(self, cells: int = 4, width: int = 64) -> None:
        super().__init__()
        self.cells = cells
        self.out_width = width
        self.embed = nn.Linear(3, width)
        self.places = nn.Parameter(0.1 * torch.randn(cells * cells, width))

    def renderings(self, view: View) -> list[Rendering]:
        """Lets dataloader workers resize the frames for `context.images()`. This is optional."""
        return [InView(view)]

    def extract(self, context: Context) -> Features:
        """Computes the frozen features. They are cached, so this runs once per frame."""
        images = context.images()  # (F, 3, H, W), resized as for the encoder
        purity = images - images.mean(dim=1, keepdim=True)
        return {'colours': adaptive_max_pool2d(purity, self.cells).flatten(2).transpose(1, 2)}

    def forward(self, features: Features, context: Context) -> Tokens:
        """Embeds the cached features with trainable weights."""
        colours = features['colours'].to(self.places.dtype)  # (F, cells * cells, 3)
        return Tokens.dense(self.embed(colours) + self.places)

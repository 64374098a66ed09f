import torch
from torch import nn
from torch.nn.functional import adaptive_max_pool2d

from hopmm.models import Hint
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, InView, Rendering, Tokens, View


@HINTS.register_module()
class ColourHint(Hint):
    """One token a region: its purest red, green and blue. A small lamp survives this pooling."""

    reads = ('frames',)

    def __init__(self, cells: int = 4, width: int = 64) -> None:
        super().__init__()
        self.cells = cells
        self.out_width = width
        self.embed = nn.Linear(3, width)
        self.places = nn.Parameter(0.1 * torch.randn(cells * cells, width))

    def renderings(self, view: View) -> list[Rendering]:
        """Optional: loader workers then resize the frames for `context.images()`."""
        return [InView(view)]

    def extract(self, context: Context) -> Features:
        """The frozen half: it runs once a frame, and is cached."""
        images = context.images()  # (frames, 3, size, size), in the encoder's view
        purity = images - images.mean(dim=1, keepdim=True)
        return {'colours': adaptive_max_pool2d(purity, self.cells).flatten(2).transpose(1, 2)}

    def forward(self, features: Features, context: Context) -> Tokens:
        """The trainable half."""
        colours = features['colours'].to(self.places.dtype)  # (frames, cells * cells, 3)
        return Tokens.dense(self.embed(colours) + self.places)

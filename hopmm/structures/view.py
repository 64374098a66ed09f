from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hopmm.errors import UserError
from hopmm.media.frame import Frame

_PAD_COLOUR = (122, 116, 104)  # CLIP's mean colour, as LLaVA pads


@dataclass(frozen=True)
class View:
    """How the encoder lays a frame on its square input: `pad` centres it, `stretch` fills it.

    A teacher that renders the same view at another size sees the same place in each patch.
    """

    mode: str
    size: int
    patch_size: int

    def __post_init__(self) -> None:
        if self.mode not in ('pad', 'stretch'):
            raise UserError(f"view must be 'pad' or 'stretch', not {self.mode!r}")

    def grid(self, frame: Frame) -> tuple[int, int]:
        """The (height, width) of the encoder's patches for this frame."""
        return (self.size // self.patch_size,) * 2

    def arrange(self, frame: Frame) -> Image.Image:
        """The picture that is then resized to a square."""
        image = Image.fromarray(frame.pixels)
        if self.mode == 'stretch':
            return image
        side = max(image.size)
        square = Image.new('RGB', (side, side), _PAD_COLOUR)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def render(self, frame: Frame, size: int | None = None) -> Image.Image:
        side = size or self.size
        return self.arrange(frame).resize((side, side), Image.Resampling.BICUBIC)


def stack_images(images: Sequence[Image.Image], device: torch.device) -> Tensor:
    """(images, 3, height, width), from 0 to 1."""
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images]))
    return pixels.to(device).permute(0, 3, 1, 2) / 255

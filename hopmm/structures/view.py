import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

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
    follows_frame_size: ClassVar[bool] = False
    """Whether a larger frame may take more tokens."""

    def __post_init__(self) -> None:
        if self.mode not in ('pad', 'stretch'):
            raise UserError(f"view must be 'pad' or 'stretch', not {self.mode!r}")

    def shape(self, frame: Frame) -> tuple[int, int]:
        """The (height, width) of the encoder's input for this frame."""
        return self.size, self.size

    def shape_for_teacher(self, frame: Frame, size: int, multiple: int) -> tuple[int, int]:
        """That shape, scaled to about `size` x `size` pixels, in steps of `multiple`."""
        height, width = self.shape(frame)
        scale = size / math.sqrt(height * width) / multiple
        return max(round(height * scale), 1) * multiple, max(round(width * scale), 1) * multiple

    def grid(self, frame: Frame) -> tuple[int, int]:
        """The (height, width) of the encoder's patches for this frame."""
        height, width = self.shape(frame)
        return height // self.patch_size, width // self.patch_size

    def content(self, frame: Frame) -> tuple[float, float, float, float]:
        """Where the frame itself lies on the grid, in patches: (left, top, right, bottom)."""
        height, width = frame.pixels.shape[:2]
        rows, columns = self.grid(frame)
        if self.mode == 'stretch':
            return 0, 0, columns, rows
        side = max(height, width)
        left, top, step = (side - width) // 2, (side - height) // 2, rows / side
        return left * step, top * step, (left + width) * step, (top + height) * step

    def content_share(self, frame: Frame) -> tuple[float, float, float, float]:
        """`content` from 0 to 1, and so for a grid of any size."""
        (left, top, right, bottom), (rows, columns) = self.content(frame), self.grid(frame)
        return left / columns, top / rows, right / columns, bottom / rows

    def arrange(self, frame: Frame) -> Image.Image:
        """The picture that is then resized to the encoder's input."""
        image = Image.fromarray(frame.pixels)
        if self.mode == 'stretch':
            return image
        side = max(image.size)
        square = Image.new('RGB', (side, side), _PAD_COLOUR)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def render(self, frame: Frame, size: int | tuple[int, int] | None = None) -> Image.Image:
        height, width = (size, size) if isinstance(size, int) else size or self.shape(frame)
        return self.arrange(frame).resize((width, height), Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class NativeView(View):
    """Keeps a frame's aspect and, within a range of pixels, its size. `size` is a side's step."""

    min_pixels: int
    max_pixels: int
    follows_frame_size = True

    def shape(self, frame: Frame) -> tuple[int, int]:
        height, width = frame.pixels.shape[:2]
        rows, columns = round(height / self.size), round(width / self.size)
        if rows * columns * self.size**2 > self.max_pixels:
            shrinkage = math.sqrt(height * width / self.max_pixels)
            rows, columns = (math.floor(side / shrinkage / self.size) for side in (height, width))
        elif rows * columns * self.size**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * growth / self.size) for side in (height, width))
        return max(rows, 1) * self.size, max(columns, 1) * self.size


def cells_in(content: Sequence[float], grid: Sequence[int]) -> np.ndarray:
    """Which of a grid's cells hold a part of the frame, which lies at `View.content_share`."""
    left, top, right, bottom = content
    rows, columns = (np.linspace(0, 1, count + 1) for count in grid[:2])
    inside = (rows[1:] > top + 1e-6) & (rows[:-1] < bottom - 1e-6)
    return inside[:, None] & (columns[1:] > left + 1e-6) & (columns[:-1] < right - 1e-6)


def stack_images(images: Sequence[Image.Image], device: torch.device) -> Tensor:
    """For plugins that resize in the step: (images, 3, height, width), from 0 to 1."""
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images]))
    return pixels.to(device).permute(0, 3, 1, 2) / 255

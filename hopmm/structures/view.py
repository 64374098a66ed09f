"""How a frame is fitted to a part's input. Dataloader workers can make these renderings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hopmm.errors import UserError
from hopmm.media.frame import Frame
from hopmm.structures.sample import Sample
from hopmm.structures.tokens import to_device

_PAD_COLOUR = (122, 116, 104)  # CLIP's mean colour, as LLaVA pads
Rendering = Callable[[Frame], Any]
"""A function from a frame to a picture: a uint8 `(H, W, 3)` array, or a dict that holds arrays.

Renderings that compare equal must make the same picture. They run in other processes and threads.
"""


@dataclass(frozen=True)
class View:
    """How the encoder fits a frame to its square input, and cuts it into patches.

    A teacher that renders the same view at another size has patches aligned with the encoder's.

    Examples:
        >>> import numpy as np
        >>> from hopmm.structures import Frame, View
        >>> view = View('pad', size=336, patch_size=14)
        >>> frame = Frame(np.zeros((48, 96, 3), np.uint8))
        >>> view.grid(frame)
        (24, 24)
        >>> view.content(frame)  # six rows of padding above the frame, and six below
        (0.0, 6.0, 24.0, 18.0)
    """

    mode: str
    """`pad` centres the frame on the square, and `stretch` fills the square."""
    size: int
    """The side of the encoder's input, in pixels."""
    patch_size: int
    """The side of a patch, in pixels."""
    follows_frame_size: ClassVar[bool] = False
    """Whether a larger frame may take more tokens."""

    def __post_init__(self) -> None:
        if self.mode not in ('pad', 'stretch'):
            raise UserError(f"view must be 'pad' or 'stretch', not {self.mode!r}")

    def rows_of(self, sample: Sample) -> Mapping[int, Frame]:
        """The frames that get a row of tokens, by their position in the clip.

        That is all of them, unless a base merges a video's frames. The later one then stands for
        its pair.
        """
        return dict(enumerate(sample.frames))

    def shape(self, frame: Frame) -> tuple[int, int]:
        """The (height, width) of the encoder's input for this frame."""
        return self.size, self.size

    def shape_for_teacher(self, frame: Frame, size: int, multiple: int) -> tuple[int, int]:
        """Scales `shape` to about `size` x `size` pixels, with sides that `multiple` divides."""
        height, width = self.shape(frame)
        scale = size / math.sqrt(height * width) / multiple
        return max(round(height * scale), 1) * multiple, max(round(width * scale), 1) * multiple

    def grid(self, frame: Frame) -> tuple[int, int]:
        """The (height, width) of the encoder's patches for this frame."""
        height, width = self.shape(frame)
        return height // self.patch_size, width // self.patch_size

    def content(self, frame: Frame) -> tuple[float, float, float, float]:
        """The frame's box on the grid, without padding: (left, top, right, bottom) in patches."""
        height, width = frame.pixels.shape[:2]
        rows, columns = self.grid(frame)
        if self.mode == 'stretch':
            return 0, 0, columns, rows
        side = max(height, width)
        left, top, step = (side - width) // 2, (side - height) // 2, rows / side
        return left * step, top * step, (left + width) * step, (top + height) * step

    def content_share(self, frame: Frame) -> tuple[float, float, float, float]:
        """The box of `content`, normalised to 0 to 1 so that it fits a grid of any size."""
        (left, top, right, bottom), (rows, columns) = self.content(frame), self.grid(frame)
        return left / columns, top / rows, right / columns, bottom / rows

    def arrange(self, frame: Frame) -> Image.Image:
        """Returns the frame before it is resized, padded to a square if the mode is `pad`."""
        image = Image.fromarray(frame.pixels)
        if self.mode == 'stretch':
            return image
        side = max(image.size)
        square = Image.new('RGB', (side, side), _PAD_COLOUR)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def render(self, frame: Frame, size: int | tuple[int, int] | None = None) -> Image.Image:
        """Returns the frame in this view, resized to `size` or else to the encoder's input size."""
        height, width = (size, size) if isinstance(size, int) else size or self.shape(frame)
        return self.arrange(frame).resize((width, height), Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class NativeView(View):
    """A view that keeps a frame's aspect ratio and, within a range of pixel counts, its size.

    Here `size` is not the input's side: each side is rounded to a multiple of it.
    """

    min_pixels: int
    """A frame with fewer pixels is scaled up."""
    max_pixels: int
    """A frame with more pixels is scaled down."""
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
    """Returns an `(H, W)` mask of the grid cells that overlap a box from `View.content_share`."""
    left, top, right, bottom = content
    rows, columns = (np.linspace(0, 1, count + 1) for count in grid[:2])
    inside = (rows[1:] > top + 1e-6) & (rows[:-1] < bottom - 1e-6)
    return inside[:, None] & (columns[1:] > left + 1e-6) & (columns[:-1] < right - 1e-6)


@dataclass(frozen=True)
class Pictures:
    """The pictures that a worker or a thread has rendered before the forward pass."""

    renderings: Sequence[Rendering] = ()
    made: Mapping[tuple, Any] = field(default_factory=dict)
    """The pictures, by `key_of`."""

    @staticmethod
    def key_of(frame: Frame, rendering: int) -> tuple:
        return frame.digest, rendering, *frame.variant

    def of(self, frame: Frame, rendering: Rendering) -> Any:
        """Returns the picture as CPU tensors, and renders it now if it is missing."""
        index = self.renderings.index(rendering) if rendering in self.renderings else -1
        made = self.made.get(self.key_of(frame, index))
        return _as_tensors(rendering(frame) if made is None else made)

    def pin_memory(self) -> 'Pictures':
        pinned = tree_map_only(Tensor, Tensor.pin_memory, _as_tensors(dict(self.made)))
        return Pictures(self.renderings, pinned)


@dataclass(frozen=True)
class InView:
    """A rendering that pads or stretches a frame as the encoder does.

    Examples:
        >>> from hopmm.structures import Frame, InView, View
        >>> InView(View('pad', size=64, patch_size=8), 224)(Frame.blank()).shape
        (224, 224, 3)
    """

    view: View
    """The encoder's view."""
    size: int | tuple[int, int] | None = None
    """The side of a square, or (height, width). By default, the encoder's input size."""

    def __call__(self, frame: Frame) -> np.ndarray:
        return np.array(self.view.render(frame, self.size))


@dataclass(frozen=True)
class InTeacherView:
    """Renders the encoder's view at about `size` x `size` pixels, in multiples of `multiple`."""

    view: View
    size: int
    multiple: int

    def __call__(self, frame: Frame) -> np.ndarray:
        shape = self.view.shape_for_teacher(frame, self.size, self.multiple)
        return np.array(self.view.render(frame, shape))


@dataclass(frozen=True)
class FittedInBox:
    """A rendering that scales the whole frame to fit a box, and keeps its aspect ratio.

    Examples:
        >>> import numpy as np
        >>> from hopmm.structures import FittedInBox, Frame
        >>> FittedInBox((100, 100))(Frame(np.zeros((200, 400, 3), np.uint8))).shape
        (50, 100, 3)
    """

    box: tuple[int, ...]
    """The box's (height, width)."""
    multiple: int = 1
    """Each side of the result is rounded to a multiple of this."""

    def __call__(self, frame: Frame) -> np.ndarray:
        image = Image.fromarray(frame.pixels)
        scale = min(self.box[0] / image.height, self.box[1] / image.width)
        width, height = (max(round(side * scale / self.multiple), 1) for side in image.size)
        size = width * self.multiple, height * self.multiple
        return np.array(image.resize(size, Image.Resampling.BILINEAR))


def standardize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Normalises `(B, 3, H, W)` images. torchvision's version syncs with the GPU to check `std`."""
    moments = to_device(torch.tensor([list(mean), list(std)], dtype=images.dtype), images.device)
    return (images - moments[0, :, None, None]) / moments[1, :, None, None]


def _as_tensors(picture: Any) -> Any:
    return tree_map_only(
        np.ndarray, lambda a: torch.from_numpy(np.require(a, None, ['C', 'W'])), picture
    )

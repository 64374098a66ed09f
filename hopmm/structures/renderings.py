"""A part's CPU preprocessing of a frame, such as a resize, which dataloader workers can run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hopmm.media.frame import Frame
from hopmm.structures.transfer import to_device
from hopmm.structures.view import View

Rendering = Callable[[Frame], Any]
"""A function from a frame to a picture: a uint8 `(H, W, 3)` array, or a dict that holds arrays.

Renderings that compare equal must make the same picture. They run in other processes and threads.
"""


@dataclass(frozen=True)
class Pictures:
    """The pictures that a worker or a thread has rendered before the forward pass."""

    renderings: Sequence[Rendering] = ()
    made: Mapping[tuple[str, int], Any] = field(default_factory=dict)
    """The pictures, keyed by the frame's digest and the rendering's index."""

    def of(self, frame: Frame, rendering: Rendering) -> Any:
        """Returns the picture as CPU tensors, and renders it now if it is missing."""
        is_known = rendering in self.renderings
        made = self.made.get((frame.digest, self.renderings.index(rendering))) if is_known else None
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

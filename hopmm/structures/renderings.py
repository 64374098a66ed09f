"""The CPU's work on a frame for one part, such as a resize. Loader workers can do it ahead."""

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
"""Makes a picture of a frame: a uint8 (H, W, 3) array, or a dict that holds arrays.

Those that are equal make the same picture. It runs in other processes and threads.
"""


@dataclass(frozen=True)
class Pictures:
    """The pictures that a worker or a thread has rendered before the step."""

    renderings: Sequence[Rendering] = ()
    made: Mapping[tuple[str, int], Any] = field(default_factory=dict)
    """By the frame's digest and the rendering's index."""

    def of(self, frame: Frame, rendering: Rendering) -> Any:
        """The picture, as tensors on the host. One that is missing is made now."""
        is_known = rendering in self.renderings
        made = self.made.get((frame.digest, self.renderings.index(rendering))) if is_known else None
        return _as_tensors(rendering(frame) if made is None else made)

    def pin_memory(self) -> 'Pictures':
        pinned = tree_map_only(Tensor, Tensor.pin_memory, _as_tensors(dict(self.made)))
        return Pictures(self.renderings, pinned)


@dataclass(frozen=True)
class InView:
    """The frame in the encoder's view. `size` is as for `Context.images`."""

    view: View
    size: int | tuple[int, int] | None = None

    def __call__(self, frame: Frame) -> np.ndarray:
        return np.array(self.view.render(frame, self.size))


@dataclass(frozen=True)
class InTeacherView:
    """The encoder's view at about `size` x `size` pixels, with sides that `multiple` divides."""

    view: View
    size: int
    multiple: int

    def __call__(self, frame: Frame) -> np.ndarray:
        shape = self.view.shape_for_teacher(frame, self.size, self.multiple)
        return np.array(self.view.render(frame, shape))


@dataclass(frozen=True)
class FittedInBox:
    """The whole frame with its aspect kept, scaled to fit a (height, width) box."""

    box: tuple[int, ...]
    multiple: int = 1

    def __call__(self, frame: Frame) -> np.ndarray:
        image = Image.fromarray(frame.pixels)
        scale = min(self.box[0] / image.height, self.box[1] / image.width)
        width, height = (max(round(side * scale / self.multiple), 1) for side in image.size)
        size = width * self.multiple, height * self.multiple
        return np.array(image.resize(size, Image.Resampling.BILINEAR))


def standardize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Normalises (B, 3, H, W) images. torchvision's own would read the device, to check `std`."""
    moments = to_device(torch.tensor([list(mean), list(std)], dtype=images.dtype), images.device)
    return (images - moments[0, :, None, None]) / moments[1, :, None, None]


def _as_tensors(picture: Any) -> Any:
    return tree_map_only(
        np.ndarray, lambda a: torch.from_numpy(np.require(a, None, ['C', 'W'])), picture
    )

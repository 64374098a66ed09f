import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture, as uint8 RGB of shape (height, width, 3)."""

    pixels: np.ndarray
    time: float | None = None
    """Seconds into its video, or as its table gives it."""
    camera: str | None = None

    @cached_property
    def digest(self) -> str:
        """Names the pixels, so that a frame is recognised whichever file it came from."""
        content = hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()
        return f'{self.pixels.shape}{content}'

    @classmethod
    def blank(cls) -> 'Frame':
        return cls(np.zeros((64, 64, 3), np.uint8))


class UnreadFrame(Frame):
    """A blank in place of a frame that is not decoded, and whose size is so unknown."""

    @cached_property
    def digest(self) -> str:
        return 'unread'  # a base may give it another size than a real blank

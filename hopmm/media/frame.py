import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Frame:
    """One decoded picture, with its time and its camera if they are known.

    Examples:
        >>> import numpy as np
        >>> from hopmm.structures import Frame
        >>> frame = Frame(np.zeros((720, 1280, 3), np.uint8), time=0.5, camera='front')
        >>> frame.pixels.shape
        (720, 1280, 3)
        >>> frame.digest == Frame(frame.pixels.copy()).digest
        True
    """

    pixels: np.ndarray
    """The picture as uint8 RGB, of shape `(H, W, 3)`. It is read-only, since samples share it."""
    time: float | None = None
    """The time in seconds, from the start of the video or from the table's `times` column."""
    camera: str | None = None
    """The name of the camera, such as `CAM_FRONT`."""

    def __post_init__(self) -> None:
        vars(self)['pixels'] = self.pixels.view()
        self.pixels.flags.writeable = False

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        self.__post_init__()

    @cached_property
    def digest(self) -> str:
        """A hash of the pixels, which identifies the picture whichever file it came from."""
        content = hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()
        return f'{self.pixels.shape}{content}'

    @property
    def variant(self) -> tuple:
        """Whatever else its pictures and features depend on, for a frame that a base has fitted."""
        return ()

    @classmethod
    def blank(cls) -> 'Frame':
        """Returns a black frame of 64 x 64 pixels."""
        return cls(np.zeros((64, 64, 3), np.uint8))


class UnreadFrame(Frame):
    """A blank placeholder for a frame that has not been decoded, so its size is unknown."""

    @cached_property
    def digest(self) -> str:
        return 'unread'  # a base model may size it differently from a real blank frame

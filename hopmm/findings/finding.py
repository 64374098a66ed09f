from dataclasses import dataclass

import numpy as np

Box = tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Finding:
    """One thing that a perception system finds in a frame. It has a box, a mask or both."""

    label: str
    score: float = 1.0
    box: Box | None = None
    """(left, top, right, bottom), from 0 to 1."""
    mask: np.ndarray | None = None
    """(height, width) probabilities or bools, at any resolution, over the whole frame."""
    track: int | str | None = None
    """The same in each frame that shows this object."""
    distance: float | None = None
    """From the camera, in metres."""
    attributes: tuple[str, ...] = ()
    """Words such as `red` or `braking`."""
    time: float | None = None
    """When it was found, in seconds, if that is not quite its frame's time."""

    @property
    def has_details(self) -> bool:
        """Whether more is known of it than what and where it is."""
        return self.track is not None or self.distance is not None or bool(self.attributes)

    @property
    def bounds(self) -> Box | None:
        """Its box, or else the one around its mask. None if that is empty."""
        if self.box is not None or self.mask is None:
            return self.box
        covered = self.mask > 0.5
        rows, columns = (np.flatnonzero(covered.any(axis)) for axis in (1, 0))
        if not rows.size:
            return None
        height, width = covered.shape
        corners = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
        left, top, right, bottom = map(int, corners)
        return left / width, top / height, right / width, bottom / height

from dataclasses import dataclass

import numpy as np

Box = tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Finding:
    """One object or region that a detector, a segmenter or an annotation marks in a frame.

    A finding has a box, a mask or both.

    Examples:
        >>> import numpy as np
        >>> from hopmm.readers.findings import Finding
        >>> car = Finding('car', 0.9, box=(0.4, 0.5, 0.6, 0.8), distance=12.0)
        >>> car.has_details
        True
        >>> road = Finding('road', mask=np.array([[False, False], [True, True]]))
        >>> road.bounds
        (0.0, 0.5, 1.0, 1.0)
    """

    label: str
    """The name of the class, such as `car`."""
    score: float = 1.0
    """The confidence, from 0 to 1."""
    box: Box | None = None
    """`(left, top, right, bottom)`, as fractions of the frame's width and height."""
    mask: np.ndarray | None = None
    """Probabilities or booleans of shape `(H, W)` that cover the whole frame, at any resolution."""
    track: int | str | None = None
    """The track id, which is the same in every frame that shows this object."""
    distance: float | None = None
    """The distance from the camera, in metres."""
    attributes: tuple[str, ...] = ()
    """Words such as `red` or `braking`."""
    time: float | None = None
    """The time of the detection in seconds, if it differs from the frame's time."""
    is_crowd: bool = False
    """Whether it stands for many objects, which were not marked one by one."""
    is_region: bool = False
    """Whether it is an area of a label map, and so may be several objects, or part of one."""
    source_label: str | None = None
    """The source's own label, if its `names` option has replaced that."""

    @property
    def has_details(self) -> bool:
        """Whether the finding has a track id, a distance or attributes."""
        return self.track is not None or self.distance is not None or bool(self.attributes)

    @property
    def is_uncertain(self) -> bool:
        """Whether its score is low, or it has the attribute `uncertain`."""
        return self.score < 0.5 or 'uncertain' in self.attributes

    @property
    def bounds(self) -> Box | None:
        """The box, or else the bounding box of the mask. None without a box or any masked pixel."""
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


Found = list[Finding] | None
"""A frame's findings. An empty list says that nothing was found, and None that nothing is known."""

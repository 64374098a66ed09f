from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Region:
    """Something that a hint has found in a frame, for `hopmm explain`. It has a box or a mask."""

    label: str
    score: float
    box: tuple[float, float, float, float] | None = None
    """(left, top, right, bottom), from 0 to 1."""
    mask: np.ndarray | None = None
    """(height, width) probabilities, at any resolution, over the whole frame and nothing else."""

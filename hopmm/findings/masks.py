"""From a semantic segmentation to findings."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from hopmm.findings.finding import Finding

MASK_SIZE = (180, 320)
"""(height, width). Masks are kept at this size whatever the frame's, to keep the cache small."""
_SPECK = 0.0001  # of the frame; a smaller area is noise at a class's border


def shrink_map(values: np.ndarray) -> np.ndarray:
    """Resizes a map of class ids or of booleans to `MASK_SIZE`."""
    image = Image.fromarray(values.astype(np.int32))
    return np.asarray(image.resize(MASK_SIZE[::-1], Image.Resampling.NEAREST)).astype(values.dtype)


def split_label_map(
    labels: np.ndarray, name_of: Callable[[int], str | None], scores: np.ndarray | None = None
) -> list[Finding]:
    """Makes a finding of each connected component of a class, so touching objects become one.

    Args:
        labels: The class id of each pixel, `(H, W)`.
        name_of: Returns the label for a class id, or None to leave the class out.
        scores: The confidence of each pixel, `(H, W)`.
    """
    from scipy import ndimage

    findings = []
    height, width = labels.shape
    for number in np.unique(labels).tolist():
        if (name := name_of(number)) is None:
            continue
        areas, _ = ndimage.label(labels == number, np.ones((3, 3)))
        for index, (rows, columns) in enumerate(ndimage.find_objects(areas), start=1):
            if np.count_nonzero(areas[rows, columns] == index) <= _SPECK * labels.size:
                continue
            mask = areas == index
            left, right = columns.start / width, columns.stop / width
            box = left, rows.start / height, right, rows.stop / height
            score = 1.0 if scores is None else float(scores[mask].mean())
            findings.append(Finding(name, score, box, mask, is_region=True))
    return findings

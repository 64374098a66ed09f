"""From a semantic segmentation to findings, and back."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from hopmm.readers.findings.finding import Finding
from hopmm.readers.findings.geometry import area_of, box_of
from hopmm.readers.findings.vocabulary import is_unlabelled, plain_name

MASK_SIZE = (180, 320)
"""(height, width). Masks are kept at this size whatever the frame's, to keep the cache small."""
IGNORED = 255
"""The class id of a pixel that has no label."""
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


def paint_label_map(findings: Sequence[Finding], classes: Sequence[str]) -> np.ndarray:
    """Draws findings as class ids. Between objects it is 0, and between regions `IGNORED`."""
    is_map = bool(findings) and all(finding.is_region for finding in findings)
    height, width = MASK_SIZE
    labels = np.full(MASK_SIZE, IGNORED if is_map else 0, np.int64)
    # What is drawn last is in front: the nearest, or else the smallest.
    for each in sorted(findings, key=lambda f: (-(f.distance or np.inf), -area_of(f))):
        is_ignored = is_unlabelled(each.label) or each.is_uncertain
        number = IGNORED if is_ignored else classes.index(plain_name(each.label))
        if each.mask is not None:
            labels[shrink_map(each.mask > 0.5)] = number
        else:
            left, top, right, bottom = np.multiply(box_of(each), [width, height] * 2).round()
            labels[int(top) : int(bottom), int(left) : int(right)] = number
    return labels

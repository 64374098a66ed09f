"""Joins what two sources have found in one frame."""

from dataclasses import replace

import numpy as np

from hopmm.findings.finding import Finding
from hopmm.findings.geometry import box_of

_SAME_OBJECT = 0.5


def merge_findings(known: list[Finding], new: list[Finding]) -> list[Finding]:
    """Merges two sources' findings. An object in both is kept once, with the details of both.

    A region of a label map may cover several objects, or part of one. It is therefore dropped if
    it lies mostly inside one of the other source's findings, or if one lies mostly inside it.
    """
    if not known or not new:
        return known or new
    ious, overlaps = _overlaps(known, new)
    merged, rest = dict(enumerate(known)), dict(enumerate(new))
    while ious.max() >= _SAME_OBJECT:
        row, column = map(int, np.unravel_index(ious.argmax(), ious.shape))
        merged[row] = _completed(known[row], rest.pop(column))
        ious[row], ious[:, column] = 0, 0
    for row, column in np.argwhere(overlaps >= _SAME_OBJECT).tolist():
        if _is_area(new[column]):
            rest.pop(column, None)
        elif _is_area(known[row]) and merged.get(row) is known[row]:
            del merged[row]
    return [*merged.values(), *rest.values()]


def _overlaps(known: list[Finding], new: list[Finding]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pair's box IoU and intersection over the smaller box, or 0 if labels differ."""
    first, second = np.array(list(map(box_of, known)))[:, None], np.array(list(map(box_of, new)))
    sides = np.minimum(first, second)[..., 2:] - np.maximum(first, second)[..., :2]
    common = sides.clip(0).prod(-1) * [[a.label == b.label for b in new] for a in known]
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1).clip(1e-9) for boxes in (first, second)]
    return common / (sum(areas) - common), common / np.minimum(*areas)


def _completed(finding: Finding, other: Finding) -> Finding:
    return replace(
        finding,
        track=other.track if finding.track is None else finding.track,
        distance=other.distance if finding.distance is None else finding.distance,
        attributes=tuple(dict.fromkeys((*finding.attributes, *other.attributes))),
        time=other.time if finding.track is None else finding.time,
    )


def _is_area(finding: Finding) -> bool:
    return finding.mask is not None and not finding.has_details

"""Keeps once each object that was found twice in one frame."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from hopmm.readers.findings.finding import Finding, Found
from hopmm.readers.findings.geometry import box_of

_SAME_OBJECT = 0.5
_SAME_DETECTION = 0.9  # far above what non-maximum suppression lets one run keep


def merge_sources(by_source: Sequence[Found]) -> Found:
    """Merges what each source found. Only all of them together can say that there is nothing."""
    merged = reduce(merge_findings, (found or [] for found in by_source))
    return None if not merged and None in by_source else merged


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


def without_repeats(findings: list[Finding]) -> list[Finding]:
    """Keeps the most confident of each set of findings that share a label and a box."""
    if len(findings) < 2:
        return findings
    ranked = sorted(findings, key=lambda finding: -finding.score)
    ious, _ = _overlaps(ranked, ranked)
    repeats = {ranked[row] for row, _ in np.argwhere(np.tril(ious >= _SAME_DETECTION, -1))}
    return [finding for finding in findings if finding not in repeats]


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
        is_crowd=finding.is_crowd or other.is_crowd,
        is_region=finding.is_region and other.is_region,
        attributes=tuple(dict.fromkeys((*finding.attributes, *other.attributes))),
        time=other.time if finding.track is None else finding.time,
    )


def _is_area(finding: Finding) -> bool:
    return finding.mask is not None and not finding.has_details

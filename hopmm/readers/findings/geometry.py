"""Where a finding is, how near, what it stands on, how it moves, and which others it repeats."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from hopmm.media.frame import Frame
from hopmm.readers.findings.finding import Box, Finding, Found

SECTORS = {
    'left edge': (0.0, 0.2),
    'left': (0.2, 0.4),
    'left of center': (0.4, 0.5),
    'right of center': (0.5, 0.6),
    'right': (0.6, 0.8),
    'right edge': (0.8, 1.0),
}
"""Fifths of the frame's width. The middle one is halved, so that each sector lies on one side."""
EDGE = 0.005  # a box that ends this close to the frame's edge is cut by it

_NEARNESS = {'very near': 7.5, 'near': 15.0, 'mid-range': 30.0}  # up to so many metres
# The focal length, as a fraction of the frame's longer side. This is a view of 70 degrees, and
# cameras of 50 to 90 are wrong by less than one word.
_FOCAL_LENGTH = 0.7
_BOTTOM_METRES = 3.75  # the distance of the ground at the frame's lower edge
_SLIVER = 0.1  # a sector counts if it holds this share of a finding, or is this much covered by it
_FOOTING = 0.02  # of the frame's height, above and below a thing's lowest point
_STILL = {'metres': 0.3, 'growth': 0.05, 'sideways': 0.02}  # smaller changes are taken for jitter
_SAME_OBJECT = 0.5
_SAME_DETECTION = 0.9  # far above what non-maximum suppression lets one run keep


def box_of(finding: Finding) -> Box:
    return finding.bounds or (0, 0, 0, 0)


def area_of(finding: Finding) -> float:
    """Returns the area as a fraction of the frame."""
    if finding.mask is not None:
        return np.count_nonzero(finding.mask > 0.5) / finding.mask.size
    left, top, right, bottom = box_of(finding)
    return (right - left) * (bottom - top)


def area_by_column(finding: Finding) -> Callable[[float, float], float]:
    """Returns a function that gives the finding's area between two fractions of the width."""
    left, top, right, bottom = box_of(finding)
    if finding.mask is None:
        return lambda start, end: max(min(end, right) - max(start, left), 0) * (bottom - top)
    up_to = [0, *((finding.mask > 0.5).sum(axis=0).cumsum() / finding.mask.size).tolist()]
    width = len(up_to) - 1
    return lambda start, end: up_to[round(end * width)] - up_to[round(start * width)]


def sectors_of(finding: Finding) -> set[str]:
    left, _, right, _ = box_of(finding)
    if finding.mask is None:
        edges, heights = np.array([left, right]), np.ones(1)
    else:
        heights = (finding.mask > 0.5).sum(axis=0)
        edges = np.linspace(0, 1, len(heights) + 1)
    area_up_to = np.concatenate([[0], np.cumsum(heights * np.diff(edges))])
    sectors = set()
    for name, (start, end) in SECTORS.items():
        inside = np.ptp(np.interp([start, end], edges, area_up_to))
        if inside > _SLIVER * min(area_up_to[-1], (end - start) * heights.max()):
            sectors.add(name)
    return sectors


def nearness_of(metres: float) -> str:
    return next((word for word, most in _NEARNESS.items() if metres <= most), 'distant')


def distance_by_size(finding: Finding, height: float, frame: Frame) -> float | None:
    """Estimates the distance in metres of an object that is really `height` metres high."""
    _, top, _, bottom = box_of(finding)
    rows, columns = frame.pixels.shape[:2]
    metres = _FOCAL_LENGTH * max(rows, columns) * height / max((bottom - top) * rows, 1e-9)
    # What the frame cuts off would only bring it nearer, so the nearest word still holds.
    is_whole = top >= EDGE and bottom <= 1 - EDGE
    return metres if is_whole or metres <= min(_NEARNESS.values()) else None


def lens_factor(field_of_view: float) -> float:
    """Returns the factor that corrects `distance_by_size` for a view of so many degrees."""
    return 0.5 / np.tan(np.radians(field_of_view / 2)) / _FOCAL_LENGTH


def distance_by_horizon(finding: Finding, horizon: float) -> float:
    """On flat ground, distance is inversely proportional to the depth below the horizon."""
    below = (box_of(finding)[3] - horizon) / (1 - horizon)
    return _BOTTOM_METRES / max(below, 1e-9)


def is_cut(box: Box) -> bool:
    """Whether the frame's edge hides part of an object, so that this is not its whole box."""
    left, top, right, bottom = box
    return min(left, top, 1 - right, 1 - bottom) < EDGE


def ground_under(finding: Finding, grounds: Sequence[Finding]) -> str | None:
    return next((label for label, _ in ground_cover(finding, grounds).most_common(1)), None)


def ground_cover(finding: Finding, grounds: Sequence[Finding]) -> Counter[str]:
    """Returns the share that each kind of ground has of a strip along the bottom edge."""
    left, _, right, bottom = box_of(finding)
    cover: Counter[str] = Counter()
    for ground in grounds:
        if ground.mask is not None:
            height, width = ground.mask.shape
            rows = _cells(bottom - _FOOTING, bottom + _FOOTING, height)
            strip = ground.mask[rows, _cells(left, right, width)] > 0.5
            cover[ground.label] += strip.sum() / max(strip.size, 1)
    return +cover


def approach_between(before: Finding, now: Finding, seconds: float | None) -> str | None:
    """Says whether a tracked object nears the camera, by its distance or else by its height."""
    speed = ''
    if before.distance is not None and now.distance is not None:
        gain = before.distance - now.distance
        has_moved = abs(gain) > _STILL['metres']
        speed = f' at {abs(gain) / seconds:.1f} m/s' if seconds else ''
    else:
        gain = growth_between(before, now)[1]
        has_moved = abs(gain) > _STILL['growth']
    return ('approaching' if gain > 0 else 'receding') + speed if has_moved else None


def shift_between(before: Finding, now: Finding) -> str | None:
    old, new = box_of(before), box_of(now)
    shift = (new[0] + new[2] - old[0] - old[2]) / 2
    return f'moving {"right" if shift > 0 else "left"}' if abs(shift) > _STILL['sideways'] else None


def growth_between(before: Finding, now: Finding) -> np.ndarray:
    """Returns the relative change of a box's width and height."""
    old, new = (np.subtract(box[2:], box[:2]) for box in (box_of(before), box_of(now)))
    return new / old.clip(1e-9) - 1


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersects two arrays of boxes, `(..., 4)`, which are broadcast against each other."""
    sides = np.minimum(first, second)[..., 2:] - np.maximum(first, second)[..., :2]
    return sides.clip(0).prod(-1)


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


def _cells(start: float, end: float, count: int) -> slice:
    return slice(max(int(start * count), 0), int(np.ceil(end * count)))


def _overlaps(known: list[Finding], new: list[Finding]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pair's box IoU and intersection over the smaller box, or 0 if labels differ."""
    first, second = np.array(list(map(box_of, known)))[:, None], np.array(list(map(box_of, new)))
    common = shared_areas(first, second) * [[a.label == b.label for b in new] for a in known]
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

"""Where a finding is, how near, what it stands on and how it moves, from the picture alone."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hopmm.findings.finding import Box, Finding

SECTORS = {
    'left edge': (0.0, 0.2),
    'left': (0.2, 0.4),
    'left of center': (0.4, 0.5),
    'right of center': (0.5, 0.6),
    'right': (0.6, 0.8),
    'right edge': (0.8, 1.0),
}
"""Fifths of the frame's width. The middle one is halved, so that each sector lies on one side."""

# On flat ground, distance is inversely proportional to how far below the horizon an object stands.
# These are fractions of the way from the horizon to the frame's bottom. Each doubles the distance.
_NEARNESS = {'very near': 1 / 2, 'near': 1 / 4, 'mid-range': 1 / 8}
_SLIVER = 0.1  # a sector counts if it holds this share of a finding, or is this much covered by it
_FOOTING = 0.02  # of the frame's height, above and below a thing's lowest point
_STILL = {'metres': 0.3, 'growth': 0.05, 'sideways': 0.02}  # smaller changes are taken for jitter


def box_of(finding: Finding) -> Box:
    return finding.bounds or (0, 0, 0, 0)


def area_of(finding: Finding) -> float:
    """Returns the area as a fraction of the frame."""
    if finding.mask is not None:
        return np.count_nonzero(finding.mask > 0.5) / finding.mask.size
    left, top, right, bottom = box_of(finding)
    return (right - left) * (bottom - top)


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


def nearness_of(finding: Finding, horizon: float) -> str:
    below = (box_of(finding)[3] - horizon) / (1 - horizon)
    return next((word for word, least in _NEARNESS.items() if below >= least), 'distant')


def ground_under(finding: Finding, grounds: Sequence[Finding]) -> str | None:
    """Returns the label of the ground that covers most of a strip along the bottom edge."""
    left, _, right, bottom = box_of(finding)
    cover: Counter[str] = Counter()
    for ground in grounds:
        if ground.mask is not None:
            height, width = ground.mask.shape
            rows = _cells(bottom - _FOOTING, bottom + _FOOTING, height)
            strip = ground.mask[rows, _cells(left, right, width)] > 0.5
            cover[ground.label] += strip.sum() / max(strip.size, 1)
    return next((label for label, _ in (+cover).most_common(1)), None)


def motion_between(before: Finding, now: Finding, seconds: float | None) -> list[str]:
    """Describes a tracked object's motion relative to the camera, which may itself be moving."""
    old, new = box_of(before), box_of(now)
    speed = ''
    if before.distance is not None and now.distance is not None:
        gain = before.distance - now.distance
        has_moved = abs(gain) > _STILL['metres']
        speed = f' at {abs(gain) / seconds:.1f} m/s' if seconds else ''
    else:
        gain = (new[3] - new[1]) / max(old[3] - old[1], 1e-9) - 1
        has_moved = abs(gain) > _STILL['growth']
    words = [('approaching' if gain > 0 else 'receding') + speed] if has_moved else []
    if abs(shift := (new[0] + new[2] - old[0] - old[2]) / 2) > _STILL['sideways']:
        words.append('moving right' if shift > 0 else 'moving left')
    return words or ['keeping its place']


def _cells(start: float, end: float, count: int) -> slice:
    return slice(max(int(start * count), 0), int(np.ceil(end * count)))

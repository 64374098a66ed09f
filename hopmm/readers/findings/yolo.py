"""YOLO's text files, as Ultralytics and CVAT write them: a line for each box or polygon.

Coordinates come in pairs, so a line has only two readings: with a score, or without. Either way, a
number that is left over is a track id. One reading must fit the whole file.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from hopmm.errors import UserError, naming
from hopmm.media.archives import cache_key
from hopmm.readers.findings.finding import Finding, as_box, as_track, check_count
from hopmm.readers.findings.geometry import without_repeats
from hopmm.readers.findings.masks import MASK_SIZE
from hopmm.readers.rows.text import read_text

_FORM = (
    'a YOLO line is CLASS X Y WIDTH HEIGHT [SCORE] [TRACK], in shares of the frame, with a score '
    'on every line or on none'
)
_SPECK = 0.05  # of the frame; two points this close are neighbours on a contour
_SAMPLED = 50  # files of a folder, to learn its habits from


class _Line(NamedTuple):
    label: int
    coordinates: list[float]
    score: float
    track: int


class _Readings(NamedTuple):
    """A line's words and numbers, and each of its two readings that fits."""

    words: tuple[str, ...]
    numbers: list[float]
    scored: _Line | None
    plain: _Line | None

    @classmethod
    def of(cls, words: Sequence[str]) -> '_Readings':
        numbers = _numbers_in(words)
        return cls(tuple(words), numbers, _split(numbers, True), _split(numbers, False))


class Habits(NamedTuple):
    """What some lines show about their writer. A positive count says yes, and a negative one no."""

    scores: int = 0
    poses: int = 0
    polygons: int = 0

    @classmethod
    def of(cls, lines: Iterable[Sequence[str]]) -> 'Habits':
        return cls.of_readings(map(_Readings.of, lines))

    @classmethod
    def of_readings(cls, lines: Iterable[_Readings]) -> 'Habits':
        scores = poses = polygons = 0
        for _, numbers, scored, plain in lines:
            scores += bool(scored) - bool(plain)
            shape = min((x.coordinates for x in (scored, plain) if x), key=len, default=[])
            polygons += len(shape) > 4
            if len(numbers) > 8:
                poses += 1 if _is_pose(numbers[1:]) else -1
        return cls(scores, poses, polygons)


def read_yolo(text: str, name_of: Callable[[int], str], others: Habits) -> list[Finding]:
    """Parses a YOLO file. The habits of the `others` in its folder settle what it leaves open."""
    lines: dict[tuple[str, ...], int] = {}
    for number, written in enumerate(text.splitlines(), start=1):
        if words := tuple(written.split()):
            lines.setdefault(words, number)
    check_count(len(lines))
    readings = list(map(_Readings.of, lines))
    habits = Habits(*map(sum, zip(Habits.of_readings(readings), others, strict=True)))
    if max(map(len, lines), default=0) > 8 and habits.poses > 0:
        raise UserError('these look like poses, which are not read; keep only their boxes')
    has_scores = _have_scores(readings, others)
    findings = []
    for number, (words, _, scored, plain) in zip(lines.values(), readings, strict=True):
        line = scored if has_scores else plain
        with naming(f'line {number}'):
            if line and _is_speck(line.coordinates, has_scores, habits.polygons > 0):
                continue
            if line is None or len(line.coordinates) < 4:
                raise UserError(f'cannot read {" ".join(words)!r:.70}; {_FORM}')
            findings.append(_to_finding(line, name_of))
    findings = without_repeats(findings)  # a second run appends to the first one's file
    for (label, track), count in Counter((f.label, f.track) for f in findings).items():
        if track and count > 1:
            raise UserError(f'{label} {track} is in {count} places; did a second run add to it?')
    return findings


def habits_in(folder: str) -> Habits:
    return _habits_in(folder, cache_key(folder))


@lru_cache(maxsize=256)
def _habits_in(folder: str, version: tuple) -> Habits:
    texts = (name for name in sorted(os.listdir(folder)) if name.lower().endswith('.txt'))
    lines: list[str] = []
    for name in islice(texts, _SAMPLED):
        with suppress(UserError, OSError):  # its own frame reports it
            lines += read_text(Path(folder, name)).splitlines()[:_SAMPLED]
    return Habits.of(map(str.split, lines))


def _have_scores(readings: Sequence[_Readings], others: Habits) -> bool:
    lines = [each.words for each in readings]
    scored, plain = _faults([x.scored for x in readings]), _faults([x.plain for x in readings])
    if scored != plain or scored[0] or not lines:
        return scored < plain
    # Every line ends in 0 or 1, which may be a score, a corner or a track.
    if all(len(words) == 7 for words in lines) and not others.polygons:
        return True  # tracked boxes are far commoner than triangles at the frame's edge
    if not others.scores and all(len(words) % 2 and words[-1].isdigit() for words in lines):
        last = lines[0][-1]
        raise UserError(f'its last {last} may be a corner or a track; write a corner as {last}.0')
    return others.scores > 0


def _faults(lines: Sequence[_Line | None]) -> tuple[int, int]:
    """Counts the lines that do not fit a reading, and then those that are unlikely in it."""
    read = list(filter(None, lines))
    tracks = [(line.label, line.track) for line in read if line.track != -1]
    odd = sum(len(line.coordinates) < 4 or not line.score for line in read)
    return len(lines) - len(read), odd + len(tracks) - len(set(tracks))


def _split(numbers: Sequence[float], has_score: bool) -> _Line | None:
    if len(numbers) < 1 + has_score:
        return None
    label, *rest = numbers
    track = rest.pop() if len(rest) % 2 != has_score else -1.0
    score = rest.pop() if has_score else 1.0
    are_whole = label.is_integer() and track.is_integer() and track >= -1
    if not (are_whole and 0 <= score <= 1 and all(-0.5 <= share <= 1.5 for share in rest)):
        return None
    return _Line(int(label), rest, score, int(track))


def _numbers_in(words: Sequence[str]) -> list[float]:
    try:
        numbers = list(map(float, words))
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _is_pose(numbers: Sequence[float]) -> bool:
    """Whether the numbers are a box and its keypoints, with or without their visibilities."""
    centre, size, rest = np.array(numbers[:2]), np.array(numbers[2:4]), numbers[4:]
    # A polygon's first two corners are often close or in line, or make a box that leaves the frame.
    are_corners = math.dist(centre, size) < _SPECK or (centre == size).any()
    is_box = not are_corners and (abs(centre - 0.5) + size / 2 <= 0.51).all()
    for step in (2, 3):
        points = np.reshape(rest[: len(rest) // step * step], (-1, step))[:, :2]
        shown = points[points.any(axis=1)]
        if len(points) - len(shown) > 2:  # a hidden keypoint is at (0, 0)
            return True
        inside = shown[(abs(shown - centre) <= 0.6 * size).all(axis=1)]
        if is_box and len(inside) >= max(2, 0.75 * len(shown)):
            low, high = inside.min(axis=0), inside.max(axis=0)
            is_centred = (abs((low + high) / 2 - centre) <= 0.3 * size).all()
            if is_centred and ((high - low) / size.clip(1e-9)).prod() >= 0.15:
                return True
    return False


def _is_speck(coordinates: Sequence[float], has_score: bool, beside_polygons: bool) -> bool:
    """Whether this is a contour of under three points, as Ultralytics writes for a tiny mask."""
    if len(coordinates) != 4:
        return beside_polygons and len(coordinates) < 4
    x, y, width, height = coordinates
    length = math.dist((x, y), (width, height))
    is_short, is_straight = length < _SPECK, x == width or y == height or length < _SPECK / 10
    # A model gives one kind of shape. A person may mix them, so then both signs are needed.
    if beside_polygons and (is_short or is_straight if has_score else is_short and is_straight):
        return True
    if is_straight and max(x + width / 2, y + height / 2) > 1.05:
        raise UserError('it may be a box that leaves the frame, or a contour of two points')
    return False


def _to_finding(line: _Line, name_of: Callable[[int], str]) -> Finding:
    label, track = name_of(line.label), as_track(line.track)
    if len(line.coordinates) > 4:
        return Finding(label, line.score, mask=_fill(line.coordinates), track=track)
    x, y, width, height = line.coordinates
    box = as_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), 1, 1)
    return Finding(label, line.score, box, track=track)


def _fill(polygon: list[float]) -> np.ndarray:
    mask = Image.new('1', MASK_SIZE[::-1])
    points = np.reshape(polygon, (-1, 2)) * mask.size
    ImageDraw.Draw(mask).polygon(points.ravel().tolist(), fill=1)
    return np.asarray(mask)

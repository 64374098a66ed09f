"""The `Finding` type, and the checks of its values, whichever format they come in."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any
from unicodedata import normalize

import numpy as np

from hopmm.errors import UserError

Box = tuple[float, float, float, float]
MAX_FINDINGS = 2_000
"""The maximum number of findings in one frame."""

_MAX_WORD = 100  # characters of a label, a track's name or an attribute
_JOINERS = re.compile('[\u200c\u200d]')  # invisible, and part of Persian and Indic spelling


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


def as_number(value: Any, name: str) -> float:
    """Parses a finite number, which some exporters write as text."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and abs(float(value)) < 1e300:
            return float(value)
    raise UserError(f'"{name}" must be a number, not {value!r:.60}')


def as_score(value: Any) -> float:
    if not 0 <= (score := as_number(value, 'score')) <= 1:
        raise UserError(f'"score" must be from 0 to 1, not {score:g}')
    return score


def as_word(value: Any, name: str) -> str:
    """Validates a short text and puts it on one line, because it becomes part of a sentence."""
    word = ' '.join(normalize('NFC', str(value)).split()) if isinstance(value, str | Real) else ''
    if not 0 < len(word) <= _MAX_WORD or not _JOINERS.sub('', word).isprintable():
        raise UserError(
            f'"{name}" must be printable text of up to {_MAX_WORD} characters, not {value!r:.60}'
        )
    return word


def as_corners(value: Any, name: str) -> list[float]:
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != 4:
        raise UserError(f'"{name}" must be four numbers, not {value!r:.60}')
    return [as_number(number, name) for number in value]


def as_box(corners: Sequence[float], width: float, height: float) -> Box:
    """Normalises (left, top, right, bottom) by the picture's size, and clips it to the picture."""
    left, top, right, bottom = corners
    spelt = f'the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g})'
    if right < left or bottom < top:
        raise UserError(f'{spelt} ends before it starts; a box is left, top, right, bottom')
    if left > width or top > height or right < 0 or bottom < 0:
        raise UserError(f'{spelt} lies outside the frame of {width:g} x {height:g}')
    return (
        max(left / width, 0),
        max(top / height, 0),
        min(right / width, 1),
        min(bottom / height, 1),
    )


def as_attributes(value: Any) -> tuple[str, ...]:
    """Parses attributes from words, or from a dict such as {'colour': 'red', 'braking': True}."""
    if isinstance(value, Mapping):
        given = {key: each for key, each in value.items() if each or type(each) in (int, float)}
        value = [key if each is True else f'{key} {each}' for key, each in given.items()]
    words = value if isinstance(value, list | tuple) else [value]
    return tuple(as_word(word, 'attributes').replace('_', ' ') for word in words)


def as_track(value: Any) -> str | None:
    """Parses a track id. Trackers use -1 for an object that has no track yet."""
    if value in (None, -1, '-1', ''):
        return None
    is_whole = isinstance(value, float) and value.is_integer()  # pandas casts integers with gaps
    return as_word(int(value) if is_whole else value, 'track')


def as_distance(value: Any) -> float | None:
    if value is None:
        return None
    if (metres := as_number(value, 'distance')) < 0:
        raise UserError(f'"distance" is metres from the camera, and cannot be {value}')
    return metres


def check_count(findings: int) -> None:
    if findings > MAX_FINDINGS:
        raise UserError(f'{findings} findings in one frame, and the limit is {MAX_FINDINGS}')

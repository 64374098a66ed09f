"""Checks the values of a finding, whichever format they come in."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any
from unicodedata import normalize

import numpy as np

from hopmm.errors import UserError
from hopmm.readers.findings.finding import Box

MAX_FINDINGS = 2_000
"""The maximum number of findings in one frame."""
_MAX_WORD = 100  # characters of a label, a track's name or an attribute
_JOINERS = re.compile('[\u200c\u200d]')  # invisible, and part of Persian and Indic spelling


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

"""Findings as a list of dicts: in a table's cell, a JSON file, `--field` or a request."""

import ast
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from hopmm.errors import UserError
from hopmm.findings.cells import SUFFIXES
from hopmm.findings.finding import Box, Finding
from hopmm.media.frame import Frame

MAX_FINDINGS = 2_000
"""Of one frame."""
_MAX_WORD = 100  # characters of a label, a track's name or an attribute
_NEAREST_SECONDS = 0.5
_KEYS = ('label', 'box', 'score', 'track', 'distance', 'attributes', 'frame', 'time')
_EXAMPLE = '{"label": "car", "box": [left, top, right, bottom]}'


def read_listed(entries: Sequence, frames: Sequence[Frame]) -> list[list[Finding]]:
    """Each frame's findings, from one list for each frame or from one list for the whole clip.

    In the second, each entry says which `frame` or `time` it is of, unless there is one frame.
    """
    if entries and all(isinstance(each, list | tuple) for each in entries):
        if len(entries) != len(frames):
            raise UserError(f'{len(entries)} lists of findings for {len(frames)} frame(s)')
        return [read_listed(own, [frame])[0] for own, frame in zip(entries, frames, strict=True)]
    checked = list(map(_given_keys, entries))
    by_frame = [_own_entries(checked, frames, position) for position in range(len(frames))]
    return [
        [_to_finding(e, frame) for e in own] for own, frame in zip(by_frame, frames, strict=True)
    ]


def as_entries(cell: Any) -> Sequence:
    """A spreadsheet or a command line holds a list as text, spelt as JSON or as Python."""
    if isinstance(cell, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell.strip())
                break
    if cell is None or _is_nan(cell) or (isinstance(cell, str) and not cell.strip()):
        raise UserError('it is empty; where nothing was found, write []')
    if not isinstance(cell, list | tuple):
        raise UserError(
            f'{cell!r:.60} is no list of findings, and no {", ".join(SUFFIXES)} file or folder '
            'that may be opened here; for none, write []'
        )
    return cell


def as_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) < 1e300:
        raise UserError(f'"{name}" must be a number, not {value!r:.60}')
    return float(value)


def as_score(value: Any) -> float:
    if not 0 <= (score := as_number(value, 'score')) <= 1:
        raise UserError(f'"score" must be from 0 to 1, not {score:g}')
    return score


def as_word(value: Any, name: str) -> str:
    """On one line, since it goes into a sentence."""
    word = ' '.join(str(value).split()) if isinstance(value, str | Real) else ''
    if not 0 < len(word) <= _MAX_WORD or not word.isprintable():
        raise UserError(f'"{name}" must be text of up to {_MAX_WORD} characters, not {value!r:.60}')
    return word


def as_corners(value: Any, name: str) -> list[float]:
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != 4:
        raise UserError(f'"{name}" must be four numbers, not {value!r:.60}')
    return [as_number(number, name) for number in value]


def as_box(corners: Sequence[float], width: float, height: float) -> Box:
    """From left, top, right and bottom on a picture of this size. What lies outside is cut off."""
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
    """From words, or from a dict such as {'colour': 'red', 'braking': True}."""
    if isinstance(value, Mapping):
        given = {key: each for key, each in value.items() if each or type(each) in (int, float)}
        value = [key if each is True else f'{key} {each}' for key, each in given.items()]
    words = value if isinstance(value, list | tuple) else [value]
    return tuple(as_word(word, 'attributes').replace('_', ' ') for word in words)


def check_count(findings: int) -> None:
    if findings > MAX_FINDINGS:
        raise UserError(f'{findings} findings in one frame, and the limit is {MAX_FINDINGS}')


def _given_keys(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise UserError(f'a finding is a dict such as {_EXAMPLE}, not {entry!r:.60}')
    # Parquet and pandas fill in the keys that only other rows have.
    given = {k: v for k, v in entry.items() if not (v is None or _is_nan(v))}
    if unknown := [key for key in given if key not in _KEYS]:
        raise UserError(
            f'a finding has no key {unknown[0]!r:.40}, only {", ".join(_KEYS)}; write {_EXAMPLE}'
        )
    if lacking := [key for key in ('label', 'box') if key not in given]:
        raise UserError(f'a finding lacks "{lacking[0]}"; write {_EXAMPLE}')
    return given


def _own_entries(entries: list[dict], frames: Sequence[Frame], position: int) -> list[dict]:
    """Those of this frame's number, and those of the time that is nearest to its own."""
    own, timed, time = [], [], frames[position].time
    for entry in entries:
        if 'time' in entry and time is not None:
            timed.append((as_number(entry['time'], 'time') - time, entry))
        elif 'frame' not in entry and len(frames) > 1:
            remedy = 'the row\'s "times"' if 'time' in entry else 'its "frame" or "time"'
            raise UserError(f'a finding could be of any of the {len(frames)} frames; give {remedy}')
        elif (number := entry.get('frame', 0)) not in range(len(frames)):
            raise UserError(
                f'"frame" is {number!r:.20}; it counts the {len(frames)} frame(s) that are shown, '
                'from 0 (in a video, give "time")'
            )
        elif number == position:
            own.append(entry)
    nearest = min((gap for gap, _ in timed), key=abs, default=0)
    own += [entry for gap, entry in timed if gap == nearest and abs(gap) <= _NEAREST_SECONDS]
    check_count(len(own))
    return own


def _to_finding(entry: dict, frame: Frame) -> Finding:
    corners = as_corners(entry['box'], 'box')
    is_in_pixels = max(corners) > 2  # shares may overshoot a little, and no real box is so small
    height, width = frame.pixels.shape[:2] if is_in_pixels else (1, 1)
    return Finding(
        as_word(entry['label'], 'label'),
        as_score(entry.get('score', 1)),
        as_box(corners, width, height),
        track=as_track(entry.get('track')),
        distance=as_distance(entry.get('distance')),
        attributes=as_attributes(entry.get('attributes', ())),
    )


def as_track(value: Any) -> str | None:
    """Trackers give -1 to what they have not yet followed."""
    if value is None or value == -1:
        return None
    is_whole = isinstance(value, float) and value.is_integer()  # pandas' integers beside gaps
    return as_word(int(value) if is_whole else value, 'track')


def as_distance(value: Any) -> float | None:
    if value is not None and as_number(value, 'distance') < 0:
        raise UserError(f'"distance" is metres from the camera, and cannot be {value}')
    return None if value is None else float(value)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)

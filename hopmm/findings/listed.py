"""Findings as a list of dicts: in a table's cell, a JSON file, `--field` or a request."""

import ast
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, cast

import numpy as np

from hopmm.errors import HopmmWarning, UserError
from hopmm.findings.cells import SUFFIXES
from hopmm.findings.finding import Box, Finding
from hopmm.media.frame import Frame

MAX_FINDINGS = 2_000
"""The maximum number of findings in one frame."""
_MAX_WORD = 100  # characters of a label, a track's name or an attribute
_NEAREST_SECONDS = 0.5
_SAME_MOMENT = 0.05  # seconds; timestamps this close count as the same moment
_KEYS = ('label', 'box', 'score', 'track', 'distance', 'attributes', 'frame', 'time', 'camera')
_NONE_IN_TIME = (
    'a clip has findings, and none within half a second of any of its frames; '
    '"time" is in seconds from the start of the video'
)
_EXAMPLE = '{"label": "car", "box": [left, top, right, bottom]}'


def read_listed(
    entries: Sequence, frames: Sequence[Frame], classes: Sequence[str] | None = None
) -> list[list[Finding]]:
    """Returns each frame's findings, from one list per frame or one list for the whole clip.

    In a list for the whole clip, each entry needs a `frame` or `time`, unless there is one frame.
    """
    if entries and all(isinstance(each, list | tuple) for each in entries):
        if len(entries) != len(frames):
            raise UserError(f'{len(entries)} lists of findings for {len(frames)} frame(s)')
        return [
            read_listed(own, [frame], classes)[0]
            for own, frame in zip(entries, frames, strict=True)
        ]
    checked = list(map(_given_keys, entries))
    by_frame = [_own_entries(checked, frames, position) for position in range(len(frames))]
    if checked and not any(by_frame):
        warnings.warn(_NONE_IN_TIME, HopmmWarning, stacklevel=1)
    return [
        [_to_finding(e, frame, classes) for e in own]
        for own, frame in zip(by_frame, frames, strict=True)
    ]


def as_entries(cell: Any) -> Sequence:
    """Returns a cell's list, parsing JSON or Python text from a spreadsheet or a command line."""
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
            'that may be opened here; paths go in a column `findings` or `findings_NAME`'
        )
    return cell


def as_number(value: Any, name: str) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not abs(cast(float, value)) < 1e300
    ):
        raise UserError(f'"{name}" must be a number, not {value!r:.60}')
    return float(value)


def as_score(value: Any) -> float:
    if not 0 <= (score := as_number(value, 'score')) <= 1:
        raise UserError(f'"score" must be from 0 to 1, not {score:g}')
    return score


def as_word(value: Any, name: str) -> str:
    """Validates a short text and puts it on one line, because it becomes part of a sentence."""
    word = ' '.join(str(value).split()) if isinstance(value, str | Real) else ''
    if not 0 < len(word) <= _MAX_WORD or not word.isprintable():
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
    """Selects a frame's entries: those with its index, and its camera's nearest ones in time."""
    own, timed, frame = [], [], frames[position]
    cameras = [each.camera for each in frames]
    for entry in entries:
        if 'frame' in entry:
            if entry['frame'] not in range(len(frames)):
                raise UserError(
                    f'"frame" is {entry["frame"]!r:.20}; it counts the {len(frames)} frame(s) that '
                    'are shown, from 0 (in a video, give "time" alone)'
                )
            own += [entry] * (entry['frame'] == position)
            continue
        if (camera := entry.get('camera', cameras[0])) not in cameras:
            raise UserError(f'"camera" is {camera!r:.40}, which is none of the row\'s "cameras"')
        if 'camera' not in entry and cameras.count(camera) < len(cameras):
            raise UserError(
                'a finding could be of any of the cameras; give its "camera" or "frame"'
            )
        if camera != frame.camera:
            continue
        if 'time' in entry and frame.time is not None:
            timed.append(entry)
        elif cameras.count(camera) == 1:
            own.append(entry)
        else:
            remedy = 'the row\'s "times"' if 'time' in entry else 'its "frame" or "time"'
            raise UserError(f'a finding could be of any of the {len(frames)} frames; give {remedy}')
    times = [as_number(entry['time'], 'time') for entry in own if 'time' in entry]
    if times and max(times) - min(times) > _SAME_MOMENT:
        raise UserError('one frame has findings of several times; give the row\'s "times"')
    own += _nearest_in_time(timed, frame.time or 0)
    check_count(len(own))
    return own


def _nearest_in_time(entries: list[dict], time: float) -> list[dict]:
    """Selects the entries of the moment nearest to `time`, with each track only once."""
    gaps = [as_number(entry['time'], 'time') - time for entry in entries]
    moment = min(gaps, key=abs, default=math.inf)
    if abs(moment) > _NEAREST_SECONDS:
        return []
    near = [
        (gap, e) for gap, e in zip(gaps, entries, strict=True) if abs(gap - moment) <= _SAME_MOMENT
    ]
    chosen: dict[str, float] = {}
    for gap, entry in sorted(near, key=lambda pair: abs(pair[0])):
        chosen.setdefault(_identity(entry), gap)
    return [entry for gap, entry in near if gap == chosen[_identity(entry)]]


def _identity(entry: dict) -> str:
    return repr((entry['label'], entry.get('track')))


def _to_finding(entry: dict, frame: Frame, classes: Sequence[str] | None) -> Finding:
    label = entry['label']
    if classes and type(label) is int:
        if label not in range(len(classes)):
            raise UserError(f'"label" is {label}, and `classes` names {len(classes)}, from 0')
        label = classes[label]
    corners = as_corners(entry['box'], 'box')
    is_in_pixels = max(corners) > 2  # fractions may exceed 1 a little; no pixel box is so small
    height, width = frame.pixels.shape[:2] if is_in_pixels else (1, 1)
    return Finding(
        as_word(label, 'label'),
        as_score(entry.get('score', 1)),
        as_box(corners, width, height),
        track=as_track(entry.get('track')),
        distance=as_distance(entry.get('distance')),
        attributes=as_attributes(entry.get('attributes', ())),
        time=as_number(entry['time'], 'time') if 'time' in entry else None,
    )


def as_track(value: Any) -> str | None:
    """Parses a track id. Trackers use -1 for an object that has no track yet."""
    if value is None or value == -1:
        return None
    is_whole = isinstance(value, float) and value.is_integer()  # pandas casts integers with gaps
    return as_word(int(value) if is_whole else value, 'track')


def as_distance(value: Any) -> float | None:
    if value is not None and as_number(value, 'distance') < 0:
        raise UserError(f'"distance" is metres from the camera, and cannot be {value}')
    return None if value is None else float(value)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)

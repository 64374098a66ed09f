"""Findings as a list of dicts: in a table's cell, a JSON file, `--field` or a request."""

import ast
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hopmm.errors import UserError
from hopmm.media.frame import Frame
from hopmm.readers.findings.cells import SUFFIXES
from hopmm.readers.findings.finding import (
    Finding,
    Found,
    as_attributes,
    as_box,
    as_corners,
    as_distance,
    as_number,
    as_score,
    as_track,
    as_word,
    check_count,
)

NEAREST_SECONDS = 0.5
"""How far a finding's time may be from its frame's."""
_SAME_MOMENT = 0.05  # seconds; timestamps this close count as the same moment
_KEYS = ('label', 'box', 'score', 'track', 'distance', 'attributes', 'frame', 'time', 'camera')
_EXAMPLE = '{"label": "car", "box": [left, top, right, bottom]}'


def read_listed(
    entries: Sequence, frames: Sequence[Frame], name_of: Callable[[int], str], gap: Found
) -> list[Found]:
    """Returns each frame's findings, from one list per frame or one list for the whole clip.

    In a list for the whole clip, each entry needs a `frame` or `time`, unless there is one frame.
    A frame that the entries' times and cameras pass over is `gap`.
    """
    if entries and all(isinstance(each, list | tuple) for each in entries):
        if len(entries) != len(frames):
            raise UserError(f'{len(entries)} lists of findings for {len(frames)} frame(s)')
        return [
            read_listed(own, [frame], name_of, gap)[0]
            for own, frame in zip(entries, frames, strict=True)
        ]
    checked = list(map(_given_keys, entries))
    # A list by time or camera does not say whether the other frames were looked at.
    has_gaps = any(entry.keys() & {'time', 'camera'} and 'frame' not in entry for entry in checked)
    found: list[Found] = []
    for position, frame in enumerate(frames):
        own = [_to_finding(e, frame, name_of) for e in _own_entries(checked, frames, position)]
        found.append(gap if has_gaps and not own else own)
    return found


def as_entries(cell: Any) -> Sequence:
    """Returns a cell's list, parsing JSON or Python text from a spreadsheet or a command line."""
    if isinstance(cell, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell.strip())
                break
    if _is_null(cell) or (isinstance(cell, str) and not cell.strip()):
        raise UserError('it is empty; where nothing was found, write []')
    if not isinstance(cell, list | tuple):
        raise UserError(
            f'{cell!r:.60} is no list of findings, and no {", ".join(SUFFIXES)} file or folder '
            'that may be opened here; paths go in a column `findings` or `findings_NAME`'
        )
    return cell


def times_in(entries: Sequence) -> set[float]:
    """Returns the times by which a clip's entries are matched to its frames."""
    checked = (_given_keys(each) for each in entries if not isinstance(each, list | tuple))
    return {as_number(e['time'], 'time') for e in checked if 'time' in e and 'frame' not in e}


def _given_keys(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise UserError(f'a finding is a dict such as {_EXAMPLE}, not {entry!r:.60}')
    # Parquet and pandas fill in the keys that only other rows have. A lost score is no certainty.
    given = {key: value for key, value in entry.items() if key == 'score' or not _is_null(value)}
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
    if abs(moment) > NEAREST_SECONDS:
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


def _to_finding(entry: dict, frame: Frame, name_of: Callable[[int], str]) -> Finding:
    label = as_word(entry['label'], 'label')
    if label.isdecimal() or not isinstance(entry['label'], str):
        if not (number := as_number(entry['label'], 'label')).is_integer():
            raise UserError(f'"label" must be a name or a class number, not {label}')
        label = name_of(int(number))
    corners = as_corners(entry['box'], 'box')
    is_in_pixels = max(corners) > 2  # fractions may exceed 1 a little; no pixel box is so small
    height, width = frame.pixels.shape[:2] if is_in_pixels else (1, 1)
    return Finding(
        label,
        as_score(entry.get('score', 1)),
        as_box(corners, width, height),
        track=as_track(entry.get('track')),
        distance=as_distance(entry.get('distance')),
        attributes=as_attributes(entry.get('attributes', ())),
        time=as_number(entry['time'], 'time') if 'time' in entry else None,
    )


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))

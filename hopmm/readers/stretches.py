"""Reads the start and end of the video segment that a row asks about."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from hopmm.errors import UserError
from hopmm.readers.rows import column_name
from hopmm.readers.values import as_mapping, as_seconds, is_blank

Stretch = tuple[float | None, float | None]

STRETCH_KEYS = {'start': 'start', 'end': 'end', 'video_start': 'start', 'video_end': 'end'}
_OPTION_KEYS = ('chat_template_kwargs', 'mm_processor_kwargs')

_EDGES = {'start', 'starting', 'begin', 'beginning', 'end', 'ending'}
_BOUNDS = {*_EDGES, 'starts', 'ends', 'stop', 'finish', 'onset', 'offset'}
_PREPOSITIONS = {'from', 'to', 'until', 'in', 'out'}
_MOMENTS = {'t', 'ts', 'time', 'times', 'timestamp', 'timestamps', 'timecode', 'frame', 'second'}
_MOMENTS |= {'seconds', 'sec', 'secs', 'moment', 'tmin', 'tmax'}
_SPANS = {'segment', 'segments', 'span', 'window', 'windows', 'interval', 'range', 'bounds'}
_LENGTHS = {'duration', 'dur', 'length', 'len'}
_QUALIFIERS = {'video', 'vid', 'clip', 'seg', 'event', 'relevant', 'at', 'of', 'point', 'pos'}
_QUALIFIERS |= {'s', 'ms', 'msec', 'millis', 'us', 'min', 'minutes', 'hh', 'mm', 'ss', 'tc', 'pts'}
_QUALIFIERS |= {'frames', 'idx', 'index', 'no', 'number', 'stamp', 'id', 'ids', 'num', 'indices'}
_QUALIFIERS |= {'first', 'last', 'key', 'max'}
_TIME_WORDS = _BOUNDS | _PREPOSITIONS | _MOMENTS | _SPANS | _LENGTHS | _QUALIFIERS
_OTHER_QUANTITIES = {'speed', 'velocity', 'distance', 'heading', 'yaw', 'angle', 'lane', 'x', 'y'}
_OTHER_QUANTITIES |= {'lat', 'latitude', 'lon', 'lng', 'longitude', 'gps', 'km', 'odometer', 'date'}
_OTHER_QUANTITIES |= {'char', 'token', 'rear', 'dead'}
_JOINED = re.compile(r'\b(t|time|clip|video|)(start|end|begin|stop)(time|sec|frame|ms|)\b')
_OPENS_WITH_NUMBER = re.compile(r'[\s\[(\'"]*\.?\d')
_TWO_NUMBERS = re.compile(r'\d\s*s?\s*(?:[-\u2013,;\s]|to)[\s\'"]*\d')
_CLOCK_TIME = re.compile(r'\d{4}-\d\d-\d\d|(?<![.\d])\d{9}')  # a date, or Unix time


def read_stretch(*places: Mapping[str, Any]) -> Stretch:
    """Reads (start, end) in seconds from the keys of a row and of its video parts.

    An unknown key that looks like a time is refused, unless both ends are given.
    """
    options = [as_mapping(cells.get(key)) for cells in places for key in _OPTION_KEYS]
    given = [(k, v) for cells in (*places, *options) for k, v in cells.items() if not is_blank(v)]
    bounds: dict[str, float | None] = {}
    duration, unread = None, []
    for key, value in given:
        if bound := STRETCH_KEYS.get(column_name(key)):
            seconds = as_seconds(value, key)
            if bounds.setdefault(bound, seconds) != seconds:
                raise UserError(f'"{key}" is {seconds:g} s, and the row gives another {bound} too')
        elif column_name(key) == 'duration':
            duration = value
        elif key not in _OPTION_KEYS:
            unread.append((key, value))
    start, end = bounds.get('start'), bounds.get('end')
    has_bound, length = start is not None or end is not None, None
    # Without a start, a duration may be just a word, such as "short".
    if None in (start, end) and (start is not None or _has_digit(duration)):
        length = as_seconds(duration, 'duration')
    if length is not None and end is None:
        end = (start or 0) + length
    elif length is not None and end is not None and length < end:
        raise UserError('"duration" counts from "start", and the row has only "end"')
    if start is None or end is None:
        _refuse_times(unread, has_bound)
    return start, end


def _refuse_times(cells: list[tuple[str, Any]], has_bound: bool) -> None:
    for key, value in cells:
        if _is_time(key, value, has_bound):
            raise UserError(
                f'"{key}" is not read; give the seconds under "start" and "end", or rename it '
                'if it does not say what to show'
            )


def _is_time(key: str, value: Any, has_bound: bool) -> bool:
    nested = as_mapping(value)
    if any(_has_digit(nested[bound]) for bound in nested.keys() & STRETCH_KEYS):
        return True
    if not _has_digit(value):
        return False
    words = _words_of(key)
    if not words <= _TIME_WORDS:
        # "action_start" and "stop_time_of_car" may be times; "end_speed" and "stop_sign" are not.
        is_edge = words & _EDGES or ('stop' in words and words & _MOMENTS)
        return bool(is_edge and _OPENS_WITH_NUMBER.match(str(value))) and not (
            words & _OTHER_QUANTITIES
        )
    if words & _LENGTHS:  # without a start or an end, this is the whole video's length
        return has_bound
    if words & _BOUNDS:
        return True
    if words & _PREPOSITIONS:
        return bool(_OPENS_WITH_NUMBER.match(str(value)))
    if words & _MOMENTS:
        return not _CLOCK_TIME.search(str(value))
    return bool(words & _SPANS and 'id' not in words and _TWO_NUMBERS.search(str(value)))


@lru_cache(maxsize=4096)
def _words_of(key: str) -> frozenset[str]:
    """Splits a key into words. `startTime (s)` and `starttime_s` both give start, time and s."""
    spaced = re.sub(r'(?<=[a-z])(?=[A-Z])|[\W\d_]', ' ', key).lower()
    return frozenset(_JOINED.sub(r'\1 \2 \3', spaced).split())


def _has_digit(value: Any) -> bool:
    return re.search(r'\d', str(value)) is not None

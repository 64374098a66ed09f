"""YOLO's text files, as Ultralytics writes them: a line for each box or polygon."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from hopmm.errors import UserError
from hopmm.findings import listed
from hopmm.findings.finding import Finding
from hopmm.findings.masks import MASK_SIZE

_FORM = 'a line is CLASS X Y WIDTH HEIGHT [SCORE] [TRACK], in shares of the frame'


def read_yolo(text: str, name_of: Callable[[int], str]) -> list[Finding]:
    lines = {n: line.split() for n, line in enumerate(text.splitlines(), start=1) if line.strip()}
    listed.check_count(len(lines))
    # Six numbers end in a score or in a track. Only a whole file can tell what a 1 there is.
    sixths = [words[5] for words in lines.values() if len(words) == 6]
    are_tracks = all(map(str.isdigit, sixths)) and (len(sixths) == 1 or set(sixths) != {'1'})
    findings = []
    for number, words in lines.items():
        try:
            findings.append(_to_finding(_as_numbers(words), are_tracks, name_of))
        except UserError as error:
            raise UserError(f'line {number}: {error}') from error
    return findings


def _as_numbers(words: list[str]) -> list[float]:
    try:
        numbers = list(map(float, words))
    except ValueError:
        numbers = []
    if len(numbers) < 5 or not np.isfinite(numbers).all() or not numbers[0].is_integer():
        raise UserError(f'cannot read {" ".join(words)!r:.70}; {_FORM}')
    return numbers


def _to_finding(numbers: list[float], are_tracks: bool, name_of: Callable[[int], str]) -> Finding:
    label, *values = numbers
    last_is_whole = values[-1].is_integer()
    # Three corners are as many numbers as a box with a score and a track, which is whole.
    has_track = {4: False, 5: are_tracks, 6: last_is_whole}.get(len(values), values[-1] > 2)
    track = listed.as_track(values.pop()) if has_track else None
    score = listed.as_score(values.pop()) if len(values) % 2 else 1.0
    if max(values) > 2:
        raise UserError(f'{max(values):g} looks like pixels; {_FORM}')
    if len(values) > 4:
        return Finding(name_of(int(label)), score, mask=_fill(values), track=track)
    x, y, width, height = values
    box = listed.as_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), 1, 1)
    return Finding(name_of(int(label)), score, box, track=track)


def _fill(polygon: list[float]) -> np.ndarray:
    mask = Image.new('1', MASK_SIZE[::-1])
    points = np.reshape(polygon, (-1, 2)) * mask.size
    ImageDraw.Draw(mask).polygon(points.ravel().tolist(), fill=1)
    return np.asarray(mask)

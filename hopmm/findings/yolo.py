"""YOLO's text files, as Ultralytics writes them: a line for each box or polygon."""

import re
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from hopmm.errors import UserError
from hopmm.findings import listed
from hopmm.findings.finding import Finding
from hopmm.findings.masks import MASK_SIZE

_FORM = 'a line is CLASS X Y WIDTH HEIGHT [SCORE] [TRACK], in shares of the frame'


def read_yolo(text: str, name_of: Callable[[int], str], neighbours: str = '') -> list[Finding]:
    """Parses the text of a YOLO file.

    `neighbours` holds lines from other files in the folder. They help to decide whether a final 0
    or 1 is a track id or a polygon's coordinate.
    """
    lines = {n: line.split() for n, line in enumerate(text.splitlines(), start=1) if line.strip()}
    listed.check_count(len(lines))
    has_tracks = _end_in_tracks(list(lines.values()), neighbours)
    findings = []
    for number, words in lines.items():
        try:
            findings.append(_to_finding(_as_numbers(words), has_tracks, name_of))
        except UserError as error:
            raise UserError(f'line {number}: {error}') from error
    return findings


def is_yolo(text: str) -> bool:
    return bool(re.fullmatch(r'[\d\s.eE+-]*', text))


def _end_in_tracks(lines: list[list[str]], neighbours: str) -> bool:
    """Whether the lines end in track ids.

    Track ids are integers. A score or a coordinate may also be 0 or 1, but ids do not repeat.
    """
    lasts = [words[-1] for words in lines]
    if not lines or not all(len(words) > 5 and words[-1].isdigit() for words in lines):
        return False
    if max(map(int, lasts)) > 1 or len(lines) > 1:
        return max(map(int, lasts)) > 1 or len(set(lasts)) == len(lasts)
    if len(lines[0]) % 2 == 0 or len(lines[0]) == 7:  # then the last is not a coordinate
        return True
    others = {line.split()[-1] for line in neighbours.splitlines() if line.strip()} - {'0', '1'}
    if not others:
        raise UserError(
            f'its last {lasts[0]} may be a corner or a track; write a corner as {lasts[0]}.0'
        )
    return any(map(str.isdigit, others))


def _as_numbers(words: list[str]) -> list[float]:
    try:
        numbers = list(map(float, words))
    except ValueError:
        numbers = []
    if len(numbers) < 5 or not np.isfinite(numbers).all() or not numbers[0].is_integer():
        raise UserError(f'cannot read {" ".join(words)!r:.70}; {_FORM}')
    return numbers


def _to_finding(numbers: list[float], has_track: bool, name_of: Callable[[int], str]) -> Finding:
    label, *values = numbers
    track = listed.as_track(values.pop()) if has_track else None
    score = listed.as_score(values.pop()) if len(values) % 2 else 1.0
    if max(values) > 1.5:
        raise UserError(f'{max(values):g} is no share of the frame; {_FORM}')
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

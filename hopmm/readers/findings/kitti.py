"""KITTI's text files: one image's objects, or a sequence's, with the frame and the track first."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from hopmm.errors import UserError
from hopmm.media.frame import Frame
from hopmm.readers.findings.coco import ImageIndex, Picture, as_bbox, errors_at, to_finding
from hopmm.readers.findings.finding import Finding, as_number, as_score, as_word, check_count

# A name where YOLO has a number, and more values than a YOLO box with a name would have.
_FROM_TYPE = r'[^\W\d]\S*([^\S\r\n]+\S+){8}'
OPENS_OBJECTS = re.compile(r'\s*' + _FROM_TYPE)
OPENS_SEQUENCE = re.compile(r'\s*([-\d.]+[^\S\r\n]+){2}' + _FROM_TYPE)
_NUMBERS = (
    *('truncation', 'occlusion', 'alpha', 'left', 'top', 'right', 'bottom'),
    *('height', 'width', 'length', 'x', 'y', 'z', 'yaw', 'score'),
)
_OCCLUSIONS = {1.0: ['partly occluded'], 2.0: ['occluded'], 3.0: ['occluded']}
_UNKNOWN = -1000
_FPS = 10


class KittiSequence(ImageIndex):
    """A tracking file, whose frames run from 0 to the last one that has a line."""

    def __init__(self, text: str, name: str) -> None:
        objects = defaultdict(list)
        for place, words in _lines(text):
            with errors_at(place):
                annotation = _annotation(words, is_tracked=True)
                frame, track = as_number(words[0], 'frame'), as_number(words[1], 'track')
                if not (frame.is_integer() and 0 <= frame < 10**6):
                    raise UserError(
                        f'"frame" must be a whole number of six digits or fewer, not {words[0]}'
                    )
                objects[int(frame)].append(annotation | {'track_id': track})
        super().__init__(
            [
                Picture(f'{n:06}', f'frame {n}', objects[n], drive=name, moment=(n,), fps=_FPS)
                for n in range(max(objects) + 1)
            ]
        )

    def picture_at(self, path: str) -> Picture | None:
        stem, pictures = Path(path).stem, self.pictures
        return pictures[int(stem)] if stem.isdecimal() and int(stem) < len(pictures) else None


def read_objects(text: str, frame: Frame) -> list[Finding]:
    findings, (height, width) = [], frame.pixels.shape[:2]
    for place, words in _lines(text):
        with errors_at(place):
            annotation = _annotation(words, is_tracked=False)
            findings.append(to_finding(annotation, annotation['label'], width, height))
    check_count(len(findings))
    return findings


def _lines(text: str) -> Iterator[tuple[str, list[str]]]:
    lines = enumerate(map(str.split, text.splitlines()), start=1)
    return ((f'line {number}', words) for number, words in lines if words)


def _annotation(words: Sequence[str], is_tracked: bool) -> dict:
    start = 2 * is_tracked
    if len(words) - start not in (15, 16):
        raise UserError(
            f'{len(words)} values, and a KITTI line has {start + 15}, or {start + 16} with a score'
        )
    numbers = list(map(as_number, words[start + 1 :], _NUMBERS))
    truncation, occlusion, x, z = numbers[0], numbers[1], numbers[10], numbers[12]
    is_truncated = truncation >= 2 if is_tracked else truncation > 0.5
    return {
        'label': as_word(words[start], 'type'),
        'bbox': as_bbox(numbers[3:7], 'box'),
        'score': as_score(numbers[14]) if numbers[14:] else 1,
        # The tracking files write a DontCare's -1000 as its size, and -10 -1 -1 as its place.
        'distance': None if _UNKNOWN in numbers[7:13] else math.hypot(x, z),
        'attributes': _OCCLUSIONS.get(occlusion, []) + ['truncated'] * is_truncated,
    }

"""Scalabel's JSON, which is BDD100K's: a list of frames, each with its labels."""

from collections.abc import Mapping
from typing import Any

from hopmm.errors import UserError
from hopmm.readers.findings.coco import ImageIndex, Picture, as_bbox, errors_at
from hopmm.readers.findings.finding import as_attributes, as_number, as_score, as_word

_OF_A_FRAME = {'name', 'url', 'size', 'attributes', 'labels'}
_OF_A_FRAME |= {'videoName', 'frameIndex', 'timestamp'}
_COLOURS = {'R': 'red', 'Y': 'yellow', 'G': 'green', 'NA': None, 'none': None}
_FPS = 5  # of BDD100K's tracking sets


def scalabel_frames(document: Any) -> list | None:
    """Returns a document's frames, or None if it is something else, such as a table's rows."""
    frames = document.get('frames') if isinstance(document, dict) else document
    if not (isinstance(frames, list) and frames and isinstance(frames[0], dict)):
        return None
    is_bare = 'name' in frames[0] and frames[0].keys() <= _OF_A_FRAME
    return frames if is_bare or any(map(_has_labels, frames)) else None


def read_scalabel(frames: list) -> ImageIndex:
    pictures = []
    for number, frame in enumerate(frames, start=1):
        with errors_at(place := f'frame {number}'):
            pictures.append(_picture(frame, place))
    if len({each.name for each in pictures}) < len(pictures):  # each video counts from the start
        pictures = [x._replace(name=f'{x.drive}/{x.name}') if x.drive else x for x in pictures]
    return ImageIndex(pictures)


def _has_labels(frame: Any) -> bool:
    match frame:
        case {'labels': [{'category': _}, *_]}:
            return 'question' not in frame
    return False


def _picture(frame: Mapping, place: str) -> Picture:
    if not isinstance(name := frame['name'], str) or not name:
        raise UserError(f'"name" must be the name of an image, not {name!r:.60}')
    video, index = frame.get('videoName'), frame.get('frameIndex')
    drive = None if video in (None, '') else str(video)
    moment = () if index is None else (as_number(index, 'frameIndex'),)
    annotations = (_annotation(label, bool(drive)) for label in frame.get('labels') or ())
    # BDD100K leaves the key out for the frames that nobody has labelled.
    objects = list(filter(None, annotations)) if 'labels' in frame else None
    size = frame.get('size') or {}
    fps = _FPS if drive and moment else 0
    return Picture(
        name, place, objects, (size.get('width'), size.get('height')), drive, moment, fps=fps
    )


def _annotation(label: Mapping, is_tracked: bool) -> dict | None:
    box, lines = label.get('box2d'), label.get('poly2d') or ()
    # A Bezier curve stays near its control points, so they count as corners.
    polygons = [
        [number for x, y in line['vertices'] for number in (x, y)]
        for line in lines
        if line['closed'] and len(line['vertices']) > 2
    ]
    if not (box or polygons or label.get('rle')):
        if lines:
            return None  # an open line, such as a lane's, is no object
        raise UserError(f'the label {label.get("id")!r:.40} has no "box2d", "poly2d" or "rle"')
    attributes = dict(label.get('attributes') or {})
    is_crowd, colour = attributes.pop('crowd', False), attributes.pop('trafficLightColor', None)
    colour = _COLOURS.get(colour, colour)
    return {
        'label': as_word(label['category'], 'category'),
        'bbox': box and as_bbox([box['x1'], box['y1'], box['x2'], box['y2']], 'box2d'),
        'segmentation': polygons or label.get('rle'),
        'score': 1 if label.get('score') is None else as_score(label['score']),
        'track_id': label.get('id') if is_tracked else None,
        'iscrowd': is_crowd,
        'attributes': (*filter(None, [colour]), *as_attributes(attributes)),
    }

"""COCO JSON: a file of annotations, or a detector's results beside one."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from hopmm.errors import UserError, first_line
from hopmm.media.checks import check_size
from hopmm.media.frame import Frame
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
from hopmm.readers.findings.masks import shrink_map

BESIDE_RESULTS = 'annotations.json'
"""The file that names the images and categories for a COCO results file, which has only ids."""

_NOT_OF_THE_OBJECT = ('track_id', 'keyframe', 'rotation')


class CocoIndex:
    """Finds an image's annotations by the end of its path."""

    def __init__(self, document: Mapping, annotations: Sequence[Mapping]) -> None:
        for kind in ('images', 'categories'):
            for number, count in Counter(_as_id(x['id']) for x in document[kind]).most_common(1):
                if count > 1:
                    raise UserError(f'{count} {kind} share the id {number}')
        self.images: Sequence[Mapping] = document['images']
        self.info = document.get('info')
        videos = (each for each in document.get('videos') or () if isinstance(each, Mapping))
        self.videos = {str(x.get('id')): x.get('name', x.get('file_name')) for x in videos}
        self.names = {_as_id(each['id']): each['name'] for each in document['categories']}
        self.annotations: dict[str, list[Mapping]] = {
            _as_id(x['id']): [] for x in document['images']
        }
        # The images by their whole `file_name`, and by each shorter ending of it.
        self._named: dict[tuple[str, ...], list[Mapping]] = defaultdict(list)
        self._ending_in: dict[tuple[str, ...], list[Mapping]] = defaultdict(list)
        for image in document['images']:
            self._named[parts := _parts(image['file_name'])].append(image)
            for start in range(1, len(parts)):
                self._ending_in[parts[start:]].append(image)
        for each in annotations:
            if 'file_name' in each:
                image = self._id_of(each['file_name'])
            else:
                image = _listed_id(each, 'image_id', self.annotations)
            _listed_id(each, 'category_id', self.names)
            self.annotations[image].append(each)

    def findings_of(self, paths: Sequence[str], frames: Sequence[Frame]) -> list[Found]:
        images = list(map(self.image_at, paths))
        ids = {path: image['id'] for path, image in zip(paths, images, strict=True) if image}
        if len(set(ids.values())) < len(ids):
            raise UserError('two of the frames have one entry; put their folders in "file_name"')
        return list(map(self._findings_in, images, frames))

    def entries_for(self, path: str) -> list | None:
        """Returns what the file says about an image, without the ids, which exports renumber."""
        if (image := self.image_at(path)) is None:
            return None
        annotations = [
            {**each, 'id': None, 'image_id': None, 'category_id': self._name_of(each)}
            for each in self.annotations[_as_id(image['id'])]
        ]
        return [image.get('width'), image.get('height'), annotations]

    def image_at(self, path: str) -> Mapping | None:
        """Finds the image whose `file_name` has the longest ending in common with a path."""
        parts = _parts(os.path.abspath(path))
        for ending in (parts[start:] for start in range(len(parts))):
            if len(named := self._named.get(ending, [])) > 1:
                raise UserError(
                    f'{len(named)} of its images could be {path}; put folders in "file_name"'
                )
            # The root may be another machine's, but another parent is another camera or drive.
            alike = self._ending_in.get(ending, []) if len(ending) > 1 else []
            if named or len(alike) == 1:
                return (named or alike)[0]
        return None

    def _id_of(self, file_name: str) -> str:
        """Ultralytics' results name their image, and make up an `image_id` from that name."""
        parts = _parts(file_name)
        if len(images := self._named.get(parts) or self._ending_in.get(parts, [])) != 1:
            raise UserError(
                f'a result has the file_name {file_name!r}, as {len(images)} listed images do'
            )
        return _as_id(images[0]['id'])

    def _name_of(self, annotation: Mapping) -> Any:
        return self.names[_as_id(annotation['category_id'])]

    def _findings_in(self, image: Mapping | None, frame: Frame) -> Found:
        if image is None:
            return None
        height, width = frame.pixels.shape[:2]
        # The annotated image may be a resized copy of the frame.
        width = round(as_number(image.get('width') or width, 'width'))
        height = round(as_number(image.get('height') or height, 'height'))
        check_count(len(annotations := self.annotations[_as_id(image['id'])]))
        if min(width, height) < 1:
            raise UserError(f'{image["file_name"]} has the size {width} x {height}')
        try:
            return [to_finding(each, self._name_of(each), width, height) for each in annotations]
        except UserError as error:
            raise UserError(f'image {image["file_name"]}: {error}') from error


def to_finding(annotation: Mapping, name: Any, width: int, height: int) -> Finding:
    box, mask = None, decode_mask(annotation.get('segmentation'), width, height)
    if annotation.get('bbox') or mask is None:
        left, top, across, down = as_corners(annotation.get('bbox'), 'bbox')
        if 0 < max(left, top, across, down) <= 1.5:
            raise UserError(f'"bbox" must be in pixels, not {annotation["bbox"]!r:.60}')
        box = as_box((left, top, left + across, top + down), width, height)
    attributes, track = annotation.get('attributes') or (), annotation.get('instance_id')
    is_crowd = annotation.get('iscrowd') in (1, '1')
    if isinstance(attributes, Mapping):  # where CVAT keeps its own bookkeeping
        # CVAT, which gives every object `occluded`, sets iscrowd on each single mask too.
        is_crowd = is_crowd and 'occluded' not in attributes
        track = attributes.get('track_id', track)
        attributes = {k: v for k, v in attributes.items() if k not in _NOT_OF_THE_OBJECT}
    return Finding(
        as_word(name, 'name'),
        as_score(annotation.get('score', 1)),
        box,
        mask,
        as_track(annotation.get('track_id', track)),
        as_distance(annotation.get('distance')),
        as_attributes(attributes) + ('ignore',) * (annotation.get('ignore') == 1),
        is_crowd=is_crowd,
        is_region=annotation.get('is_region') in (1, '1'),
    )


class Picture(NamedTuple):
    """What a data set says about one image."""

    name: str
    """The image's path, or as much of its end as is known."""
    place: str = ''
    """Where its file lists it, such as `frame 3`."""
    objects: Sequence[dict] = ()
    """COCO annotations, with a `label` in place of the ids."""
    size: tuple[Any, Any] = (None, None)
    """Width and height. Without them, the frame's own are used."""
    drive: str | None = None
    moment: tuple[float, ...] = ()
    """Orders a drive's images. The cameras of one row share it."""
    camera: str = ''
    fps: int = 0
    """Frames a second, if objects have tracks. The moment is then the frame's number."""


class Converted(CocoIndex):
    def __init__(self, pictures: Sequence[Picture]) -> None:
        self.pictures = pictures
        images, annotations = [], []
        for number, picture in enumerate(pictures):
            width, height = picture.size
            images.append(
                {'id': number, 'file_name': picture.name, 'width': width, 'height': height}
            )
            for each in picture.objects:
                each.update(image_id=number, category_id=each['label'])
                annotations.append(each)
        labels = {each['label'] for each in annotations}
        categories = [{'id': label, 'name': label} for label in labels]
        super().__init__({'images': images, 'categories': categories}, annotations)


def as_bbox(corners: Any, name: str) -> list[float]:
    """Turns left, top, right and bottom into COCO's left, top, width and height."""
    left, top, right, bottom = box = as_corners(corners, name)
    as_box(box, math.inf, math.inf)  # checked now, while its line or row is known
    return [left, top, right - left, bottom - top]


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f'{place}: {error} is missing') from error
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        raise UserError(f'{place}: a value has the wrong form ({first_line(error)})') from error
    except UserError as error:
        raise UserError(f'{place}: {error}') from error


def decode_mask(segmentation: Any, width: int, height: int) -> np.ndarray | None:
    """Decodes polygons, or compressed or uncompressed RLE. None says to use the box instead."""
    if segmentation and isinstance(segmentation, list):
        segmentation = _polygons_as_rle(segmentation, width, height)
    if not segmentation:
        return None
    rows, columns = (int(as_number(side, 'size')) for side in segmentation['size'])
    check_size(columns, rows)
    counts = segmentation['counts']
    runs = counts if isinstance(counts, list) else _decompress(counts)
    if min(rows, columns) < 1 or min(runs, default=0) < 0 or sum(runs) != rows * columns:
        raise UserError(f'the "counts" of a mask do not fill its {columns} x {rows} pixels')
    if (columns - rows) * (width - height) < 0:
        raise UserError(f'a mask\'s "size" must be [height, width], not {[rows, columns]}')
    mask = shrink_map(np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(columns, rows).T)
    return mask if mask.any() else None  # too small to show


def _listed_id(annotation: Mapping, key: str, known: Container[str]) -> str:
    if (number := _as_id(annotation[key])) not in known:
        raise UserError(f'an annotation has the {key} {annotation[key]!r}, which is unlisted')
    return number


def _as_id(value: Any) -> str:
    return str(value).removesuffix('.0')  # tools also write 1 as "1" and as 1.0


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(normalize('NFC', path).replace('\\', '/')).parts


def _polygons_as_rle(polygons: list, width: int, height: int) -> dict | None:
    from pycocotools import mask as rle

    check_size(width, height)
    # pycocotools would take four numbers for a box.
    polygons = [[as_number(x, 'segmentation') for x in own] for own in polygons if len(own) >= 6]
    for polygon in polygons:
        if len(polygon) % 2 or max(map(abs, polygon)) > 4 * max(width, height):
            raise UserError(f'{polygon!r:.60} is no polygon in a frame of {width} x {height}')
    return rle.merge(rle.frPyObjects(polygons, height, width)) if polygons else None


def _decompress(counts: str | bytes) -> list[int]:
    """Each number is signed, in digits of five bits. From the fourth on, it is a difference."""
    runs: list[int] = []
    number = shift = 0
    for code in counts.encode() if isinstance(counts, str) else counts:
        digit = code - ord('0')
        number, shift = number | (digit & 0x1F) << shift, shift + 5
        if not digit & 0x20:  # the last digit, whose top bit is the sign
            number -= bool(digit & 0x10) << shift
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs

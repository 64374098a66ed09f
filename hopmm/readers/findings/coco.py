"""COCO's annotations and results, and the index of images that other data sets are read into."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from hopmm.errors import UserError, first_line, naming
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


class Picture(NamedTuple):
    """What a data set says about one image."""

    name: str
    """The image's path, or as much of its end as is known."""
    place: str = ''
    """Where its file lists it, such as `frame 3`."""
    objects: list | None = None
    """COCO annotations, with a `label` unless the file is COCO's. None if it is not annotated."""
    size: tuple[Any, Any] = (None, None)
    """Width and height. Without them, the frame's own are used."""
    drive: str | None = None
    moment: tuple[float, ...] = ()
    """Orders a drive's images. The cameras of one row share it."""
    camera: str = ''
    fps: int = 0
    """Frames a second, if objects have tracks. The moment is then the frame's number."""
    labels: str = ''
    """The file or folder that has its annotations, once the data set's images are found."""
    names_file: Path | None = None


class ImageIndex:
    """Finds an image's annotations by the end of its path."""

    def __init__(self, pictures: Sequence[Picture]) -> None:
        self.pictures = pictures
        # The pictures by their whole name, and by each shorter ending of it.
        self._named: dict[tuple[str, ...], list[Picture]] = defaultdict(list)
        self._ending_in: dict[tuple[str, ...], list[Picture]] = defaultdict(list)
        for picture in pictures:
            self._named[parts := _parts(picture.name)].append(picture)
            for start in range(1, len(parts)):
                self._ending_in[parts[start:]].append(picture)

    def findings_of(self, paths: Sequence[str], frames: Sequence[Frame]) -> list[Found]:
        pictures = list(map(self.picture_at, paths))
        names = {path: each.name for path, each in zip(paths, pictures, strict=True) if each}
        if len(set(names.values())) < len(names):
            raise UserError('two of the frames have one entry; put their folders in "file_name"')
        return list(map(self._findings_in, pictures, frames))

    def entries_for(self, path: str) -> list | None:
        """Returns what the file says about an image, without the ids, which exports renumber."""
        if (picture := self.picture_at(path)) is None or picture.objects is None:
            return None
        annotations = [
            {**each, 'id': None, 'image_id': None, 'category_id': self._name_of(each)}
            for each in picture.objects
        ]
        return [*picture.size, annotations]

    def picture_at(self, path: str) -> Picture | None:
        """Finds the picture whose name has the longest ending in common with a path."""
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

    def _name_of(self, annotation: Mapping) -> Any:
        return annotation['label']

    def _findings_in(self, picture: Picture | None, frame: Frame) -> Found:
        if picture is None or picture.objects is None:
            return None
        # The annotated image may be a resized copy of the frame.
        width = round(as_number(picture.size[0] or frame.pixels.shape[1], 'width'))
        height = round(as_number(picture.size[1] or frame.pixels.shape[0], 'height'))
        check_count(len(picture.objects))
        if min(width, height) < 1:
            raise UserError(f'{picture.name} has the size {width} x {height}')
        with naming(f'image {picture.name}'):
            return [to_finding(x, self._name_of(x), width, height) for x in picture.objects]


class CocoIndex(ImageIndex):
    """A COCO document's images, with its own annotations or a detector's results."""

    def __init__(self, document: Mapping, annotations: Sequence[Mapping], stem: str = '') -> None:
        for kind in ('images', 'categories'):
            for number, count in Counter(_as_id(x['id']) for x in document[kind]).most_common(1):
                if count > 1:
                    raise UserError(f'{count} {kind} share the id {number}')
        self.info = document.get('info')
        self._names = {_as_id(each['id']): each['name'] for each in document['categories']}
        listed = (each for each in document.get('videos') or () if isinstance(each, Mapping))
        videos = {str(x.get('id')): x.get('name', x.get('file_name')) for x in listed}
        by_id: dict[str, Any] = {
            _as_id(image['id']): _picture(image, videos, stem) for image in document['images']
        }
        super().__init__(list(by_id.values()))
        for each in annotations:
            if 'segments_info' in each:
                raise UserError(
                    "COCO's panoptic format is not read; give its instances file, or label maps"
                )
            if 'file_name' in each:
                picture = self._picture_named(each['file_name'])
            else:
                picture = by_id[_listed_id(each, 'image_id', by_id)]
            _listed_id(each, 'category_id', self._names)
            picture.objects.append(each)

    def _picture_named(self, file_name: str) -> Any:
        """Ultralytics' results name their image, and make up an `image_id` from that name."""
        parts = _parts(file_name)
        if len(pictures := self._named.get(parts) or self._ending_in.get(parts, [])) != 1:
            raise UserError(
                f'a result has the file_name {file_name!r}, as {len(pictures)} listed images do'
            )
        return pictures[0]

    def _name_of(self, annotation: Mapping) -> Any:
        return self._names[_as_id(annotation['category_id'])]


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


def as_bbox(corners: Any, name: str) -> list[float]:
    """Turns left, top, right and bottom into COCO's left, top, width and height."""
    left, top, right, bottom = box = as_corners(corners, name)
    as_box(box, math.inf, math.inf)  # checked now, while its line or row is known
    return [left, top, right - left, bottom - top]


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        with naming(place):
            yield
    except KeyError as error:
        raise UserError(f'{place}: {error} is missing') from error
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        raise UserError(f'{place}: a value has the wrong form ({first_line(error)})') from error


def decode_mask(segmentation: Any, width: int, height: int) -> np.ndarray | None:
    """Decodes polygons, or compressed or uncompressed RLE. None says to use the box instead.

    pycocotools checks no input: it crashes on NaN, and reads past a short RLE.
    """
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


def _picture(image: Mapping, videos: Mapping[str, Any], stem: str) -> Picture:
    video, frame = image.get('video_id'), image.get('frame_id', image.get('frame_index'))
    # Each split's file may number its videos from the start.
    drive = None if video in (None, '', -1) else str(videos.get(str(video)) or f'{stem}/{video}')
    moment = (frame,) if isinstance(frame, int | float) else ()
    size = image.get('width'), image.get('height')
    return Picture(image['file_name'], f'image {image["id"]}', [], size, drive, moment)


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

"""COCO JSON: a file of annotations, or a detector's results beside one."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from hopmm.errors import UserError
from hopmm.findings import listed
from hopmm.findings.finding import Finding
from hopmm.findings.masks import shrink_map
from hopmm.media.decoding import check_size
from hopmm.media.frame import Frame

BESIDE_RESULTS = 'annotations.json'
"""The file that names the images and categories for a COCO results file, which has only ids."""
_NOT_OF_THE_OBJECT = ('track_id', 'keyframe', 'rotation')


class CocoIndex:
    """Finds an image's annotations by the end of its path."""

    def __init__(self, document: Mapping, annotations: Sequence[Mapping]) -> None:
        self.names = {each['id']: each['name'] for each in document['categories']}
        self.images: dict[str, list[Mapping]] = defaultdict(list)
        self.annotations: dict[Any, list[Mapping]] = {}
        for image in document['images']:
            self.images[_parts(image['file_name'])[-1]].append(image)
            self.annotations[image['id']] = []
        for each in annotations:
            for key, known in {'image_id': self.annotations, 'category_id': self.names}.items():
                if each[key] not in known:
                    raise UserError(
                        f'an annotation has the {key} {each[key]!r}, which is not listed'
                    )
            self.annotations[each['image_id']].append(each)

    def findings_of(self, paths: Sequence[str], frames: Sequence[Frame]) -> list[list[Finding]]:
        images = list(map(self._image_at, paths))
        if len({image['id'] for image in images}) < len(set(paths)):
            raise UserError('two of the frames have one entry; put their folders in "file_name"')
        return list(map(self._findings_in, images, frames))

    def entries_for(self, path: str) -> list:
        """Returns what the file says about an image, without the ids, which exports renumber."""
        image = self._image_at(path)
        annotations = [
            {**each, 'id': None, 'image_id': None, 'category_id': self.names[each['category_id']]}
            for each in self.annotations[image['id']]
        ]
        return [image.get('width'), image.get('height'), annotations]

    def _findings_in(self, image: Mapping, frame: Frame) -> list[Finding]:
        height, width = frame.pixels.shape[:2]
        size = (
            image.get('width') or width,
            image.get('height') or height,
        )  # the annotated image may be a resized copy of the frame
        listed.check_count(len(annotations := self.annotations[image['id']]))
        return [self._to_finding(each, *size) for each in annotations]

    def _image_at(self, path: str) -> Mapping:
        """Finds the image with this file name whose path shares the most trailing folders."""
        parts = _parts(os.path.abspath(path))
        by_depth = defaultdict(list)
        for image in self.images.get(parts[-1], ()):
            pairs = zip(parts[::-1], _parts(image['file_name'])[::-1], strict=False)
            matches = [own == other for own, other in pairs]
            if all(matches[:2]):  # a different parent folder means another camera or drive
                by_depth[[*matches, False].index(False)].append(image)
        if not by_depth:
            raise UserError(
                f'no "file_name" in it is {parts[-1]} or ends in {"/".join(parts[-2:])}'
            )
        if len(best := by_depth[max(by_depth)]) > 1:
            raise UserError(
                f'{len(best)} of its images could be {path}; put folders in "file_name"'
            )
        return best[0]

    def _to_finding(self, annotation: Mapping, width: int, height: int) -> Finding:
        box, mask = None, _decode(annotation.get('segmentation'), width, height)
        if annotation.get('bbox') or mask is None:
            left, top, across, down = listed.as_corners(annotation.get('bbox'), 'bbox')
            box = listed.as_box((left, top, left + across, top + down), width, height)
        attributes, track = annotation.get('attributes') or (), annotation.get('instance_id')
        if isinstance(attributes, Mapping):  # where CVAT keeps its own bookkeeping
            track = attributes.get('track_id', track)
            attributes = {k: v for k, v in attributes.items() if k not in _NOT_OF_THE_OBJECT}
        return Finding(
            listed.as_word(self.names[annotation['category_id']], 'name'),
            listed.as_score(annotation.get('score', 1)),
            box,
            mask,
            listed.as_track(annotation.get('track_id', track)),
            listed.as_distance(annotation.get('distance')),
            listed.as_attributes(attributes),
        )


def _decode(segmentation: Any, width: int, height: int) -> np.ndarray | None:
    """Decodes a mask from polygons, or from compressed or uncompressed RLE."""
    from pycocotools import mask as rle

    if not segmentation:
        return None
    if isinstance(segmentation, list):
        check_size(width, height)
        # pycocotools would take four numbers for a box.
        if not (polygons := [polygon for polygon in segmentation if len(polygon) >= 6]):
            return None
        segmentation = rle.merge(rle.frPyObjects(polygons, height, width))
    elif isinstance(segmentation['counts'], list):
        segmentation = rle.frPyObjects(segmentation, *segmentation['size'])
    check_size(*segmentation['size'][::-1])
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', DeprecationWarning)  # about pycocotools' use of NumPy
        mask = shrink_map(rle.decode(segmentation) > 0)
    return mask if mask.any() else None  # too small to show, so its box is used


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace('\\', '/')).parts

"""mmdetection3d's info files, as its `create_data.py` writes for nuScenes, Waymo and KITTI."""

import math
import os
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hopmm.errors import UserError, first_line
from hopmm.readers.findings.coco import ImageIndex, Picture, as_bbox, errors_at
from hopmm.readers.findings.finding import as_number

_ATTRIBUTES = dict(
    enumerate(
        (
            *('with rider', 'without rider'),  # of a cycle
            *('moving', 'standing', 'sitting or lying'),  # of a pedestrian
            *('moving', 'parked', 'stopped'),  # of a vehicle
        )
    )
)
_WAYMO = ('CAM_FRONT', 'CAM_FRONT_LEFT', 'CAM_FRONT_RIGHT', 'CAM_SIDE_LEFT', 'CAM_SIDE_RIGHT')
_NO_BOXES = 'no 2D boxes; they go in "cam_instances", or in "instances" as "bbox"'


def read_infos(document: Any) -> ImageIndex:
    if isinstance(document, list) or (isinstance(document, dict) and 'infos' in document):
        raise UserError(
            'no "data_list"; if this is the old layout ("infos", or a list), convert it with '
            "mmdetection3d's update_infos_to_v2.py"
        )
    with errors_at('not an info file of mmdetection3d'):
        rows, categories = list(document['data_list']), document['metainfo']['categories']
        names = {number: str(name) for name, number in categories.items()} | {-1: 'DontCare'}
    pictures: list[Picture] = []
    for number, row in enumerate(rows, start=1):
        with errors_at(f'row {number}'):
            pictures += _pictures(row, number, names)
    if not any(each.objects for each in pictures):
        raise UserError(_NO_BOXES)
    return ImageIndex(pictures)


def folder_of(camera: str) -> str:
    """Names a camera's folder in KITTI's layout, which Waymo is converted to."""
    return f'image_{_WAYMO.index(camera) if camera in _WAYMO else camera.removeprefix("CAM")}'


def read_pickle(path: Path) -> Any:
    """Reads a pickle as plain values, and runs none of the code that it may name.

    numpy's own loaders trust the state that a pickle gives them, so stand-ins take their place: a
    scalar becomes a number, and an array a list.
    """
    with path.open('rb') as file:
        try:
            return _Unpickler(file).load()
        except UserError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(f'not a pickle, or a damaged one ({first_line(error)})') from error


def _pictures(row: Mapping, number: int, names: Mapping[int, str]) -> Iterator[Picture]:
    # KITTI also keeps a matrix here, and cameras that have no image.
    listed = row.get('images', {}).items()
    images = {camera: x for camera, x in listed if isinstance(x, dict) and x.get('img_path')}
    share_names = len({image['img_path'] for image in images.values()}) < len(images)  # Waymo's
    moment = as_number(row.get('timestamp') or 0, 'timestamp'), number
    # Only the lidar's list counts an object's points. Its size identifies it in a camera's list.
    lidar = row.get('instances') or ()
    hidden = {_size_of(x) for x in lidar if _is_hidden(x)}
    hidden -= {_size_of(x) for x in lidar if not _is_hidden(x)} | {()}
    for camera, instances in _by_camera(row, list(images)).items():
        if camera not in images and not instances:
            continue
        with errors_at(camera):
            image = row['images'][camera]
            log, has_log, _ = os.path.basename(name := image['img_path']).partition('__')
            objects = [_annotation(x, names, _size_of(x) in hidden) for x in instances]
        yield Picture(
            f'{folder_of(camera)}/{name}' if share_names else name,
            f'row {number}',
            objects,
            (image.get('width'), image.get('height')),
            row.get('context_name') or (log if has_log else None),
            moment,
            camera,
        )


def _by_camera(row: Mapping, cameras: Sequence[str]) -> Mapping[str, Sequence[Mapping]]:
    instances = row.get('instances') or ()
    have_boxes = all('bbox' in each for each in instances)
    if 'CAM2' in cameras and 'context_name' not in row:
        cameras = ['CAM2']  # the only one that KITTI labels
    # KITTI's `cam_instances` lack the occlusions and DontCare, so its `instances` go first.
    if row.get('cam_instances') and not (len(cameras) == 1 and instances and have_boxes):
        return row['cam_instances']
    if not (have_boxes and cameras):
        raise UserError(_NO_BOXES)
    if len(cameras) == 1 and 'context_name' not in row:
        return {cameras[0]: instances}
    found: dict[str, list[Mapping]] = {camera: [] for camera in cameras}
    by_folder = {folder_of(camera): own for camera, own in found.items()}
    for each in instances:
        # Waymo gives an empty box to what no camera sees, and `bbox_3d` not in this camera's axes.
        if any(each['bbox']):
            by_folder[f'image_{each["camera_id"]}'].append({**each, 'bbox_3d': None})
    return found


def _annotation(instance: Mapping, names: Mapping[int, str], is_hidden: bool) -> dict:
    if (label := instance['bbox_label']) not in names:
        raise UserError(f'the "bbox_label" {label!r:.20} is none of the "categories"')
    distance = instance.get('depth')
    if box := instance.get('bbox_3d'):
        x, z = (as_number(box[axis], 'bbox_3d') for axis in (0, 2))
        distance = None if z == -1000 else math.hypot(x, z)  # KITTI's mark for DontCare
    elif distance is not None and as_number(distance, 'depth') < 0:
        distance = None
    words = [
        _ATTRIBUTES.get(instance.get('attr_label', -1)),
        instance.get('occluded') == 1 and 'partly occluded',
        (is_hidden or _is_hidden(instance)) and 'occluded',
        instance.get('truncated', 0) > 0.5 and 'truncated',
    ]
    return {
        'label': names[label],
        'bbox': as_bbox(instance['bbox'], 'bbox'),
        'distance': distance,
        'attributes': list(filter(None, words)),
    }


def _is_hidden(instance: Mapping) -> bool:
    is_unseen = instance.get('num_lidar_pts') == 0 or not instance.get('bbox_3d_isvalid', True)
    return is_unseen or instance.get('occluded', 0) >= 2


def _size_of(instance: Mapping) -> tuple[float, ...]:
    return tuple(sorted(round(side, 3) for side in (instance.get('bbox_3d') or ())[3:6]))


class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        if not re.fullmatch(r'[biufSU]\d+', code):
            raise UserError(
                f'it holds the numpy dtype {code!r:.20}; only numbers and text are read'
            )
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(list):
    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran, data = state
        self.extend(_from_buffer(data, dtype, shape or -1, 'F' if is_fortran else 'C'))


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any = -1, order: Any = 'C') -> Any:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).tolist() if data else []


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        named = f'{module}.{name}'
        if (key := named.replace('numpy._core.', 'numpy.core.')) not in _STAND_INS:
            raise UserError(
                f'it names {named!r:.100}, which could run code; only plain values and numpy '
                'arrays are read'
            )
        return _STAND_INS[key]


_STAND_INS = {
    'numpy.dtype': _Dtype,
    'numpy.ndarray': None,  # only ever an argument of `_reconstruct`
    'numpy.core.multiarray._reconstruct': lambda *_: _Array(),
    'numpy.core.multiarray.scalar': lambda dtype, data: (
        _from_buffer(data, dtype, ()) if data else ''
    ),
    'numpy.core.numeric._frombuffer': _from_buffer,
    # How protocol 2, which mmengine writes, spells bytes and sets.
    '_codecs.encode': lambda text, _: text.encode('latin1'),
    '__builtin__.bytes': lambda: b'',
    '__builtin__.set': set,
}

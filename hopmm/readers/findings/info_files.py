"""mmdetection3d's info files, as its `create_data.py` writes for nuScenes, Waymo and KITTI."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hopmm.errors import UserError
from hopmm.readers.findings import values
from hopmm.readers.findings.converted import Converted, Picture, as_bbox, errors_at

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


def read_infos(document: Any) -> Converted:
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
    return Converted(pictures)


def folder_of(camera: str) -> str:
    """Names a camera's folder in KITTI's layout, which Waymo is converted to."""
    return f'image_{_WAYMO.index(camera) if camera in _WAYMO else camera.removeprefix("CAM")}'


def _pictures(row: Mapping, number: int, names: Mapping[int, str]) -> Iterator[Picture]:
    # KITTI also keeps a matrix here, and cameras that have no image.
    listed = row.get('images', {}).items()
    images = {camera: x for camera, x in listed if isinstance(x, dict) and x.get('img_path')}
    share_names = len({image['img_path'] for image in images.values()}) < len(images)  # Waymo's
    moment = values.as_number(row.get('timestamp') or 0, 'timestamp'), number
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
        x, z = (values.as_number(box[axis], 'bbox_3d') for axis in (0, 2))
        distance = None if z == -1000 else math.hypot(x, z)  # KITTI's mark for DontCare
    elif distance is not None and values.as_number(distance, 'depth') < 0:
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

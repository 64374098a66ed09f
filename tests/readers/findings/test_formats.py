"""KITTI, BDD100K and mmdetection3d's info files as cells."""

import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from hopmm.errors import UserError
from hopmm.readers.findings import reading
from hopmm.readers.findings.cells import ClassNames, FileCell
from hopmm.readers.findings.info_files import read_pickle
from hopmm.structures import Frame
from tests.helpers import output_of, write_rows
from tests.pretrained import real_data

BOX = (0.25, 0.5, 0.5, 0.8)
BOX2D = dict(x1=40, y1=45, x2=80, y2=72)
CAR = dict(bbox=[40, 45, 80, 72], bbox_label=0, bbox_3d=[3, 1, 4, 4.2, 1.5, 1.8, 0], depth=4)


def read(file, *images, size=(90, 160)):
    frames = [Frame(np.broadcast_to(np.uint8(0), (*size, 3)))] * len(images)
    return reading.read_cell(FileCell.of(str(file), '', images), frames, ClassNames())


def line(start='', truncation=0, occlusion=0):
    return f'{start}Car {truncation} {occlusion} 0.1 40 45 80 72 1.5 1.8 4.2 3 1 4 0.2'


def write(path, content):
    if path.suffix == '.pkl':
        path.write_bytes(pickle.dumps(content, 2))
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def infos(*rows):
    return dict(metainfo=dict(categories={'car': 0}), data_list=list(rows))


def test_kitti_objects(tmp_path):
    lines = [line(), line('', 0.5, 1) + ' 0.7', '', line('', 0.6, 2), line('', 0, 3)]
    write(tmp_path / 'a.txt', '\r\n'.join(lines))
    for cell in (tmp_path, tmp_path / 'a.txt'):
        (found,) = read(cell, 'a.png')
        assert {(f.label, f.box, f.distance) for f in found} == {('Car', BOX, 5)}
        assert [(f.score, *f.attributes) for f in found] == [
            (1,),
            (0.7, 'partly occluded'),
            (1, 'occluded', 'truncated'),
            (1, 'occluded'),
        ]


def test_kitti_tracks_go_by_the_frames_number(tmp_path):
    file = write(tmp_path / '0002.txt', f'{line("0 0 ", 1)}\n{line("2 7 ", 2)} 0.5')
    first, between, last, *unknown = read(file, '0.jpg', '000001.png', '0002.png', '3.png', 'a.png')
    assert [(f.track, f.score, f.attributes) for f in first + last] == [
        ('0', 1, ()),
        ('7', 0.5, ('truncated',)),
    ]
    assert between == [] and unknown == [None, None]
    assert read(file, '0002.png')[0][0].track == '7'
    assert reading.open_document(str(file)) is reading.open_document(str(file))


def test_a_version_changes_only_with_the_frames_own_lines(tmp_path):
    def versions(text):
        file = str(write(tmp_path / 'drive.txt', f'{line("0 0 ")}\n{text}'))
        return [reading.version_of_findings(FileCell.of(file, '', [x])) for x in ('0.png', '1.png')]

    before, after = versions(line('1 0 ')), versions(line('1 12 '))
    assert before[0] == after[0] and before[1] != after[1]


@pytest.mark.parametrize('wrap', [list, lambda frames: dict(frames=frames)])
def test_scalabel(tmp_path, wrap):
    def label(**attributes):
        return dict(id=4, category='car', box2d=BOX2D, attributes=attributes)

    corners = [[40, 45], [80, 45], [80, 72], [40, 72]]
    shapes = [dict(category='area', poly2d=[dict(vertices=corners, closed=x)]) for x in (0, 1)]
    lights = [label(trafficLightColor=colour) for colour in ('R', 'red', 'NA', 'none')]
    frames = [
        dict(name='a.jpg'),
        dict(name='b.jpg', labels=None),
        dict(name='c.jpg', labels=[*lights, *shapes]),
        dict(
            name='d.jpg', videoName='v', labels=[label(crowd=True, occluded=True, truncated=False)]
        ),
    ]
    file = write(tmp_path / 'x.json', wrap(frames))
    a, b, (*lights, area), (crowd,), e = read(file, *(f'{name}.jpg' for name in 'abcde'))
    assert (a, b, e) == (None, [], None)
    assert [f.attributes for f in lights] == [('red',), ('red',), (), ()]
    assert {(f.box, f.track) for f in lights} == {(BOX, None)}
    assert area.mask is not None and area.bounds == pytest.approx(BOX, abs=0.01)
    assert (crowd.is_crowd, crowd.track, crowd.attributes) == (True, '4', ('occluded',))


def test_kittis_info_file_keeps_its_occlusions_and_dont_care(tmp_path):
    unlabelled = CAR | dict(bbox_label=-1, bbox_3d=[-1000] * 3 + [-1] * 4, depth=-1000)
    row = dict(
        images=dict(CAM0={}, CAM2=dict(img_path='0.png'), R0_rect=np.eye(4)),
        instances=[
            CAR | dict(occluded=np.int64(2), score=0.0),
            unlabelled,
            CAR | dict(bbox_3d=None),
        ],
        cam_instances=dict(CAM2=[CAR]),
    )
    (found,) = read(write(tmp_path / 'x.pkl', infos(row)), 'image_2/0.png')
    assert [(f.label, f.score, f.box, f.distance, f.attributes) for f in found] == [
        ('car', 1, BOX, 5, ('occluded',)),
        ('DontCare', 1, BOX, None, ()),
        ('car', 1, BOX, 4, ()),
    ]


@pytest.mark.parametrize(
    'boxes',
    [
        dict(cam_instances=dict(CAM_FRONT=[], CAM_SIDE_LEFT=[CAR])),
        dict(instances=[CAR | dict(camera_id=3), CAR | dict(camera_id=0, bbox=[0] * 4)]),
    ],
)
def test_waymos_cameras_differ_only_by_their_folders(tmp_path, boxes):
    images = {camera: dict(img_path='0.jpg') for camera in ('CAM_FRONT', 'CAM_SIDE_LEFT')}
    file = write(tmp_path / 'x.pkl', infos(dict(images=images, context_name='c', **boxes)))
    assert list(map(len, read(file, 'image_0/0.jpg', 'image_3/0.jpg'))) == [0, 1]


@pytest.mark.parametrize('protocol', [2, 4, 5])
def test_numpys_values_become_plain_ones(tmp_path, protocol):
    grid = np.random.default_rng(0).random((2, 3))
    given = [grid, grid.T, grid.astype('>f4'), np.zeros(0), np.array(['car', 'é']), np.True_]
    given += [np.int64(3), np.float32(0.5), np.str_('bus'), np.str_('')]
    (tmp_path / 'x.pkl').write_bytes(pickle.dumps(given, protocol))
    assert read_pickle(tmp_path / 'x.pkl') == [each.tolist() for each in given]


def test_a_pickle_that_names_a_function_is_refused_without_running_it(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    with pytest.raises(UserError, match=r"x\.pkl: it names '\w+\.mkdir'"):
        read(write(tmp_path / 'x.pkl', infos(MakesFolder())), 'a.png')
    assert not (tmp_path / 'ran').exists()


def row_with(**instance):
    return dict(images=dict(CAM=dict(img_path='0.png')), instances=[instance])


@pytest.mark.parametrize(
    ('name', 'content', 'message'),
    [
        ('0.txt', f'{line()}\nCar 0 0', 'line 2: 3 values, and a KITTI line has 15'),
        ('0.txt', line().replace('80', '8o'), 'line 1: "right" must be a number'),
        ('x.txt', line('0 1 ') + ' 7', 'line 1: "score" must be from 0 to 1'),
        ('x.txt', line('-1 1 '), 'line 1: "frame" must be'),
        ('x.txt', line('0 1 ').replace('80', '8'), 'line 1: .* ends before it starts'),
        ('x.json', [dict(name='0.png'), dict(labels=[])], "frame 2: 'name' is missing"),
        ('x.json', [dict(name='0.png', labels=[dict(category='car')])], 'frame 1: .* no "box2d"'),
        ('x.pkl', dict(infos=[]), '.*old layout'),
        ('x.pkl', dict(data_list=[]), ".*'metainfo' is missing"),
        ('x.pkl', infos(row_with(bbox_3d=[0] * 7)), 'row 1: no 2D boxes'),
        ('x.pkl', infos(row_with(**CAR | dict(bbox_label=5))), 'row 1: CAM: the "bbox_label" 5'),
        ('x.pkl', np.array([{}]), "it holds the numpy dtype 'O8'"),
    ],
)
def test_bad_input_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f'{name}: {message}'):
        read(write(tmp_path / name, content), '0.png')


def test_data_check_reads_them_and_sees_a_mismatch(tmp_path, capsys):
    files = {
        'drive.txt': line('0 1 '),
        'x.json': [dict(name='0.png', labels=[dict(category='car', box2d=BOX2D)])],
        'x.pkl': infos(row_with(**CAR)),
    }
    for name, content in files.items():
        write(tmp_path / name, content)
        for image, status, said in (('0.png', 0, 'car'), ('5.png', 1, 'matches no frame')):
            Image.new('RGB', (160, 90)).save(tmp_path / image)
            row = dict(image=image, question='Go?', answer='No', findings=name)
            table = write_rows(tmp_path / 'table.jsonl', [row])
            assert said in output_of(capsys, 'data', 'check', table, status=status).lower()


def test_the_real_files():
    root = real_data('annotations')
    (found,) = read(root / 'kitti/training/label_2', '000001.png', size=(375, 1242))
    assert [f.distance and round(f.distance) for f in found] == [69, 61, 46, *[None] * 4]
    frames = read(root / 'kitti/tracking/0001.txt', *map(str, range(447)), size=(375, 1242))
    found = [f for own in frames for f in own]
    assert len(found) == 4271 and all((f.label == 'DontCare') == (not f.distance) for f in found)
    names = [f'b1c66a42-6f7d68ca-{n:07}.jpg' for n in range(1, 21)]
    frames = read(root / 'bdd100k/box_track_sample.json', *names, size=(720, 1280))
    assert all(frames) and all(f.track for own in frames for f in own)
    name = 'b1c81faa-3df17267-0000001.jpg'
    (found,) = read(root / 'bdd100k/example_annotation.json', name, size=(720, 1280))
    assert len(found) == 4 and all(f.mask.any() for f in found)
    images = map(str, root.glob('nuscenes/*.jpg'))
    frames = read(root / 'nuscenes/nuscenes_infos_sample.pkl', *images, size=(900, 1600))
    words = [word for own in frames for f in own for word in f.attributes]
    assert sum(map(len, frames)) == 84 and words.count('standing') == 7
    assert 0 < words.count('occluded') < 10

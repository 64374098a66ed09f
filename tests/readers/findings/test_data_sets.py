import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from hopmm.errors import UserError
from hopmm.media import VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.readers.findings.cells import ClassNames
from hopmm.readers.findings.data_sets import guess_drives, list_clips
from hopmm.readers.findings.reading import read_cell
from hopmm.structures import Frame
from tests.pretrained import real_data

FRAME = Frame(np.zeros((90, 160, 3), np.uint8))
KITTI = 'Car 0 0 0.1 40 45 80 72 1.5 1.8 4.2 3 1 4 0.2'
YOLO = '0 0.5 0.4 0.2 0.3'


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content=''):
    """Images stay empty, since none may be opened."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def images_of(clips):
    return [' '.join(map(os.path.relpath, clip.footage.images)) for clip in clips]


def labels_of(clip):
    found = read_cell(
        clip.fields['findings'], [FRAME] * len(clip.footage.images), ClassNames(), gap=[]
    )
    return [f.label for own in found for f in own]


def coco(*images, **more):
    return dict(
        images=[dict(id=n, **image) for n, image in enumerate(images)],
        categories=[dict(id=1, name='car')],
        annotations=[dict(image_id=0, category_id=1, bbox=[40, 45, 40, 27], is_region=True)],
        **more,
    )


@pytest.mark.parametrize('folder', ['notes', 'notes/images', 'images', 'train2017', 'far'])
def test_cocos_images_are_found(folder):
    names = ['a_10.jpg', 'a_9.jpg', 'missing.jpg']
    file = write('notes/instances_train2017.json', coco(*(dict(file_name=x) for x in names)))
    with pytest.raises(UserError, match=r'looked in .*notes.*train2017/a_10.jpg.*--media-root'):
        list_clips(file)
    for name in names[:2]:
        write(f'{folder}/{name}')
    clips = list_clips(file, 'far' if folder == 'far' else None)
    assert images_of(clips) == [f'{folder}/{x}.jpg' for x in ('a_9', 'a_10', 'missing')]
    assert [clip.drive for clip in clips] == ['a', 'a', None]
    assert clips[1].origin.endswith('instances_train2017.json, image 0')
    assert read_cell(clips[1].fields['findings'], [FRAME], ClassNames())[0][0].is_region


def test_cocos_videos_are_drives():
    images = [
        dict(file_name=str(write(f'{n}.jpg')), video_id=n // 2, frame_id=-n) for n in range(4)
    ]
    clips = list_clips(write('x.json', coco(*images, videos=[dict(id=1, name='rain')])))
    assert images_of(clips) == ['1.jpg', '0.jpg', '3.jpg', '2.jpg']
    assert [clip.drive for clip in clips] == ['x/0', 'x/0', 'rain', 'rain']


@pytest.mark.parametrize(
    'content',
    [
        [dict(image='a.jpg', question='Go?', name='x', labels=['car'], image_id=3)],
        dict(question='Go?', frames=['a.jpg'], images=['a.jpg']),
        dict(scene=dict(key_frames={})),
        '{"question": "Go?"}\n{"question": "Stop?"}',
        '[{"question": ',
        [],
    ],
)
def test_tables_and_raw_footage_are_no_data_sets(content):
    write('images/a.jpg'), write('notes.txt', 'Filmed in May.')
    for source in (write('x.json', content), write('x.csv', 'question'), Path('images'), Path()):
        assert list_clips(source) is None


@pytest.mark.parametrize(
    ('name', 'content', 'message'),
    [
        ('x.json', dict(images=[], categories=[]), "'annotations' is missing"),
        ('x.json', json.dumps(coco(dict(file_name='a.jpg')))[:-5], 'line 1'),
        ('x.json', dict(images=[], categories=[], annotations=[]), 'lists no image'),
        ('x.pkl', 'text', 'not a pickle'),
        ('x.yaml', 'train: [', 'not YAML'),
        ('x.yaml', 'val: images', 'no `train`'),
        ('x.yaml', 'train: images', 'looked in .*images.*--media-root'),
    ],
)
def test_a_broken_data_set_is_named(name, content, message):
    with pytest.raises(UserError, match=f'{name}.*{message}') as caught:
        list_clips(write(name, content))
    assert '\n' not in str(caught.value)


@pytest.mark.parametrize(
    ('name', 'settings', 'layout'),
    [
        ('set/data.yaml', 'train: images/train', '{kind}/{split}'),
        ('set/coco8.yaml', 'path: /not/here\ntrain: [images\\train]', '{kind}/{split}'),
        ('configs/mine.yml', 'path: ../set\ntrain: train.txt', '{kind}/{split}'),
        ('set/data.yaml', 'train: ../train/images', '{split}/{kind}'),
    ],
)
def test_yolo_gives_only_the_split_that_is_asked_for(name, settings, layout):
    def at(kind, split):
        return 'set/' + layout.format(kind=kind, split=split)

    for split in ('train', 'valid'):
        write(f'{at("labels", split)}/a.txt', YOLO)
        write(f'{at("images", split)}/a.jpg'), write(f'{at("images", split)}/empty.jpg')
    write('set/train.txt', './images/train/a.jpg\r\n\r\nimages/train/empty.jpg')
    sources = {write(name, f'{settings}\nnames: [car]'): 'train'}
    if name.startswith('set'):
        sources |= {
            Path('set'): 'train',
            Path(at('', 'valid') if '..' in settings else at('images', 'valid')): 'valid',
        }
    for source, split in sources.items():
        clips = list_clips(source)
        assert images_of(clips) == [f'{at("images", split)}/{x}.jpg' for x in ('a', 'empty')]
        assert list(map(labels_of, clips)) == [['car'], []]


@pytest.mark.parametrize(
    'source', ['.', 'training', 'training/label_02', 'training/label_02/7.txt']
)
def test_kittis_tracks_give_a_pair_each_second(source):
    write('training/label_02/7.txt', f'0 1 {KITTI}\n25 1 {KITTI}')
    for n in range(26):
        write(f'training/image_02/7/{n:06}.png')
    clips = list_clips(Path(source))
    pairs = [clip for clip in clips if clip.footage.times == (0, 1)]
    assert [[int(Path(x).stem) for x in clip.footage.images] for clip in pairs] == [
        [0, 10],
        [10, 20],
    ]
    assert len(clips) == 28 and {(x.drive, x.footage.cameras) for x in clips} == {('7', ())}
    assert labels_of(pairs[0]) == ['Car']


def test_bdd100ks_layouts():
    labels = [dict(id=1, category='car', box2d=dict(x1=40, y1=45, x2=80, y2=72))]
    write('images/100k/val/a.jpg')
    (clip,) = list_clips(write('labels/det_20/det_val.json', [dict(name='a.jpg', labels=labels)]))
    assert images_of([clip]) == ['images/100k/val/a.jpg'] and labels_of(clip) == ['car']
    for video in 'vw':
        frames = [
            dict(name=f'{n}.jpg', videoName=video, frameIndex=n, labels=labels) for n in range(7)
        ]
        write(f'labels/box_track_20/train/{video}.json', frames[::-1])
        write(f'images/track/train/{video}/0.jpg')
    clips = list_clips(Path('labels/box_track_20/train'))
    assert [clip.drive for clip in clips] == ['v'] * 8 + ['w'] * 8
    assert images_of(clips)[-2] == 'images/track/train/w/0.jpg images/track/train/w/5.jpg'
    assert labels_of(clips[-2]) == ['car', 'car']


@pytest.mark.parametrize(
    ('images', 'more', 'drive'),
    [
        (
            dict(CAM_FRONT='samples/CAM_FRONT/log__f.jpg', CAM_BACK='samples/CAM_BACK/log__b.jpg'),
            {},
            'log',
        ),
        (
            dict(CAM_FRONT='training/image_0/0.jpg', CAM_SIDE_RIGHT='training/image_4/0.jpg'),
            dict(context_name='segment'),
            'segment',
        ),
        (dict(CAM2='training/image_2/0.png'), {}, None),
    ],
)
def test_an_info_files_layouts(images, more, drive):
    row = dict(
        images={camera: dict(img_path=write(path).name) for camera, path in images.items()},
        cam_instances={camera: [dict(bbox=[40, 45, 80, 72], bbox_label=0)] for camera in images},
    )
    document = dict(metainfo=dict(categories=dict(car=0)), data_list=[row | more])
    Path('x.pkl').write_bytes(pickle.dumps(document))
    clips = list_clips(Path('x.pkl'))
    assert images_of(clips)[-1] == ' '.join(images.values()) and clips[-1].drive == drive
    cameras = [*zip(images), tuple(images)] if drive else [()]
    assert [clip.footage.cameras for clip in clips] == cameras
    assert labels_of(clips[-1]) == ['car'] * len(images)


@pytest.mark.parametrize(
    ('paths', 'drives'),
    [
        ('x/0001TP_006690.png x/0001TP_006720.png x/b-1.png', ['0001TP', '0001TP', None]),
        ('x/1.png x/2.png', ['source', 'source']),
        ('x/a/f/1.png x/a/f/2.png x/b/f/1.png x/b/f/1.png', ['a/f', 'a/f', None, None]),
        ('a_1_jpg.rf.0f3c.jpg a_1_jpg.rf.9be1.jpg', ['a', 'a']),
        ('', []),
    ],
)
def test_drives_are_guessed(paths, drives):
    assert guess_drives(paths.split(), 'source') == drives


@pytest.mark.parametrize(
    ('source', 'counts'),
    [
        ('kitti', [1, 7]),
        ('kitti/training/label_2', [1, 7]),
        ('nuscenes/nuscenes_infos_sample.pkl', [47, 18, 2, 10, 2, 5, 84]),
    ],
)
def test_the_real_data_sets(source, counts, monkeypatch):
    monkeypatch.undo()  # HOPMM_DATA may be relative
    clips = list_clips(real_data('annotations') / source)
    found = [
        read_cell(x.fields['findings'], read_footage(x.footage, VideoSampling()), ClassNames())
        for x in clips
    ]
    assert [sum(map(len, own)) for own in found] == counts


@pytest.mark.parametrize(
    ('paths', 'drive'),
    [
        ('run1_000001_front.jpg run1_000002_front.jpg', 'run1'),
        ('aachen_000000_000019_leftImg8bit.png aachen_000001_000019_leftImg8bit.png', 'aachen'),
        ('1532402927.612.jpg 1532402928.112.jpg', 'source'),
        ('frame_01.jpg frame_02.jpg', 'source'),
        ('CAM_BACK/n015__CAM_BACK__15324.jpg CAM_FRONT/n015__CAM_FRONT__15324.jpg', 'n015'),
    ],
)
def test_a_frames_number_and_its_camera_are_no_part_of_its_drive(paths, drive):
    assert guess_drives(paths.split(), 'source') == [drive] * 2

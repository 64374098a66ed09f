"""Videos and the benchmarks' folders, with made-up text and drawn frames."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from hopmm.datasets.toy import write_toy_table


def numbered(number):
    """A picture that shows its number as eight stripes, which survive any codec."""
    bits = np.unpackbits(np.array([number], np.uint8)) * np.uint8(255)
    return np.tile(bits.repeat(8)[None, :, None], (32, 1, 3))


def number_of(pixels):
    return int(np.packbits(pixels[16, 4::8, 1] > 127)[0])


def write_picture(path, number=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(numbered(number)).save(path)
    return path


def write_video(path, frames=100, codec='libx264', ticks=None, **container_options):
    """Ten frames a second. Frame i shows i, and starts at `ticks[i]` tenths of a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == '.gif':
        first, *rest = (Image.fromarray(numbered(number)) for number in range(frames))
        first.save(path, save_all=True, append_images=rest, duration=100, loop=0)
        return path
    with av.open(str(path), 'w', container_options=container_options) as container:
        stream = container.add_stream(codec, rate=10, width=64, height=32, pix_fmt='yuv420p')
        stream.codec_context.gop_size = 12
        for number, tick in enumerate(ticks or range(frames)):
            frame = av.VideoFrame.from_ndarray(numbered(number), format='rgb24')
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1), encoding='utf-8')
    return path


def write_lingoqa(path, zipped=False):
    """Three clips with two questions each. A question's second reference is six rows on."""
    rows = []
    for answers in (['None.', '2'], ['No\xa0cars.', 'Two.']):
        for clip in range(3):
            segment = f'{clip:032x}'
            images = [f'images/{path.stem}/{segment}/{number}.jpg' for number in range(5)]
            for number, image in enumerate(images):
                write_picture(path.parent / image, 10 * clip + number)
            for number, question in enumerate(['Any Cars ahead?', 'How many lanes?']):
                ids = {'question_id': f'{number + 10:032x}', 'segment_id': segment}
                row = {**ids, 'images': images, 'question': question, 'answer': answers[number]}
                rows.append({**row, '__index_level_0__': len(rows)})
    pq.write_table(pa.Table.from_pylist(rows), path)
    if zipped:
        shutil.make_archive(path.parent / 'images', 'zip', path.parent, 'images')
        shutil.rmtree(path.parent / 'images')
    return path


def write_drama(folder):
    """Twenty rows with a caption, and four without."""
    rows = []
    for number in range(24):
        clip = f'combined/drive_{number // 8}/clip_{number}'
        write_video(folder / clip / 'movie.gif', frames=6)
        rows.append(
            {
                's3_fileUrl': f'https://example.com/data/drama/{clip}/frame_000001.png',
                's3_instructionReference': f'https://example.com/data/drama/{clip}/movie.gif',
                'Risk': 'Yes' if number % 6 else 'No',
                'Caption': f'A van {number} stops in the ego lane.' if number % 6 else 'N/A',
                'Suggestions (to the ego car)': 'Slow down',
                'geometry': [],
            }
        )
    return write_json(folder / 'integrated_output_v2.json', rows)


BDDX_ANSWERS = [
    ('The car stops', 'because the light is red.'),
    ('The car slows down', 'since a bus is ahead.'),
    ('The car changes lanes', 'to pass a truck.'),
    ('The car accelerates', 'as the road is clear.'),
    ('The car turns left', 'to follow the road.'),
    ('The car waits in its lane', 'because a van is turning.'),
]


def write_drivegpt4(folder):
    """Two conversations of each difficulty."""
    rows = []
    for number, answers in enumerate(BDDX_ANSWERS):
        for frame in (0, 3, 7, 11, 15, 19, 23, 27):
            write_picture(folder / 'BDD_X_imgs_select' / f'c{number}_{frame}.png', frame + number)
        texts = ['<video>\nWhat now?', answers[0], 'Why?', answers[1], 'Speed?', 'Speed: 3']
        turns = [{'from': ('human', 'gpt')[i % 2], 'value': text} for i, text in enumerate(texts)]
        rows.append({'id': f'c{number}', 'conversations': turns})
    return write_json(folder / 'conversations.json', rows)


def _toy_scenes(folder, count, seed=0):
    """(picture, label map, questions) for each scene."""
    rows = write_toy_table(folder, 'toy', count, seed).read_text().splitlines()
    for number in range(count):
        pictures = (
            Image.open(folder / k / f'toy/toy-{number:04d}.png') for k in ('images', 'labels')
        )
        yield *pictures, list(map(json.loads, rows[3 * number : 3 * number + 3]))


def write_toy_coco(folder, name='train', scenes=16):
    """COCO's layout, with a box for each toy scene's light, car and pedestrian."""
    (folder / 'images').mkdir(parents=True, exist_ok=True)
    names, images, boxes = {4: 'traffic light', 5: 'car', 6: 'pedestrian'}, [], []
    for number, (picture, labels, _) in enumerate(_toy_scenes(folder / 'toy', scenes, len(name))):
        picture.save(folder / 'images' / (file := f'{name}_{number}.jpg'))
        images.append(dict(id=number, file_name=file, width=picture.width, height=picture.height))
        for category in names:
            if box := Image.fromarray(np.asarray(labels) == category).getbbox():
                box = [*box[:2], box[2] - box[0], box[3] - box[1]]
                boxes.append(dict(id=len(boxes), image_id=number, category_id=category, bbox=box))
    categories = [dict(id=number, name=word) for number, word in names.items()]
    document = dict(images=images, annotations=boxes, categories=categories)
    return write_json(folder / f'{name}.json', document)


def write_cityscapes(folder):
    """As downloaded: `labelIds` only. The toy classes get Cityscapes' ids, and grass none."""
    ids = [23, 0, 7, 17, 19, 26, 24]
    for number, (picture, labels, _) in enumerate(_toy_scenes(folder / 'toy', 4)):
        split = ('train', 'val')[number % 2]
        for kind, end, image in (
            ('leftImg8bit', 'leftImg8bit', picture),
            ('gtFine', 'gtFine_labelIds', labels.point(ids + [0] * 249)),
        ):
            path = folder / kind / split / 'town' / f'town_{number:06d}_000019_{end}.png'
            path.parent.mkdir(parents=True, exist_ok=True)
            image.resize((320, 160), Image.Resampling.NEAREST).save(path)
    return folder


def write_camvid(folder):
    """Two frames of each of two drives. Grass is unlabelled. Test has its own frames."""
    toy = list(_toy_scenes(folder / 'toy', 8))
    for split in ('train', 'val', 'test'):
        scenes, other = (toy[4:], 'Seq05VD') if split == 'test' else (toy[:4], '0006R0')
        (folder / split).mkdir()
        (folder / f'{split}annot').mkdir()
        rows = []
        for number, (picture, labels, questions) in enumerate(scenes):
            drive = ('0001TP', other)[number % 2]
            picture.save(folder / split / f'{drive}_{number}.jpg')
            ids = [0, 11, 3, 2, 6, 8, 9] + [11] * 249
            labels.point(ids).save(folder / f'{split}annot' / f'{drive}_{number}.png')
            place = {'drive': drive, 'images': [f'{split}/{drive}_{number}.jpg']}
            rows += [json.dumps(row | place) + '\n' for row in questions]
        (folder / f'qa_{split}.jsonl').write_text(''.join(rows))
        (folder / f'qa2_{split}.jsonl').write_text(''.join(rows[::2]))
    return folder


TEAM = dict(
    method='HoP',
    team='Équipe',
    authors=['A. Author'],
    email='team@example.org',
    institution='Lab',
    country='NO',
)


def drivelm_questions(x):
    """(stage, question, answer, tag) for a frame with one object at `x` and one at 900."""
    car, van = f'<c1,CAM_FRONT,{x}.5,450.0>', '<c2,CAM_BACK,900.0,400.0>'
    return [
        ('perception', 'What matters here?', f'A red car and a van, at {car} and {van}.', 2),
        ('perception', f'How does {car} move? A. Ahead. B. Not at all.', 'A', 0),
        ('prediction', 'What comes first?', f'First notice {car}, and then {van}.', 3),
        ('planning', f'What about {van}?', 'Keep going at the same speed.', 1),
        ('planning', 'What is safe?', f'Brake gently, {x} metres on.', 1),
        ('behavior', 'And we? A. Fast. B. Slow.', 'B', 0),
    ]


def write_drivelm(folder, frames=2):
    """The training and validation files, and the sample's two. Returns the one with tags."""
    cameras = [f'CAM_{end}{side}' for end in ('FRONT', 'BACK') for side in ('', '_LEFT', '_RIGHT')]

    def write(name, changes):
        key_frames = {}
        for number in range(frames):
            paths = {camera: f'nuscenes/samples/{camera}/{number}.jpg' for camera in cameras}
            for path in paths.values():
                write_picture(folder / path, number)
            stages = {}
            for stage, question, answer, tag in drivelm_questions(100 + 50 * number):
                pair = {'Q': question, 'A': answer, 'C': None, 'tag': [tag], **changes}
                stages.setdefault(stage, []).append(pair)
            paths = {camera: f'../{path}' for camera, path in paths.items()}
            key_frames[f'f{number}'] = {'QA': stages, 'image_paths': paths}
        if changes.get('A') == '':
            stages['planning'][0]['Q'] = ''
        return write_json(folder / name, {'s': {'key_frames': key_frames}})

    write('v1_1_train_nus.json', {'tag': None})
    write('train_sample.json', {'tag': None})
    write('v1_1_val_nus_q_only.json', {'tag': None, 'A': ''})
    return write('test_eval.json', {})

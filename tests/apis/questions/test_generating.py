import json
import random
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hopmm.apis.questions import Fact, generate_questions, in_every_frame, wordings
from hopmm.errors import UserError
from hopmm.readers import read_records
from hopmm.registry import QUESTIONS
from tests.helpers import error_of, output_of, read_rows, write_rows
from tests.pretrained import real_data

CLASSES = ['car', 'Pedestrian', 'e-scooter {0} (x|y)']
WIDTH, HEIGHT = 200, 100


def write_coco(folder, frames=60, seed=0):
    """Two drives of random boxes, in which cars are much commoner in the first."""
    draw, images, boxes = random.Random(seed), [], []
    (folder / 'images').mkdir()
    for number in range(frames):
        name = f'{"ab"[number % 2]}_{number:04}.png'
        Image.new('RGB', (WIDTH, HEIGHT), (number, 0, 0)).save(folder / 'images' / name)
        images.append(dict(id=number, file_name=name, width=WIDTH, height=HEIGHT))
        for category in range(3):
            for _ in range(draw.choice([0, 1, 2, 3] if number % 2 == category else [0, 0, 1])):
                box = [draw.randrange(170), draw.randrange(60), 25, draw.randrange(8, 40)]
                boxes.append(dict(id=len(boxes), image_id=number, category_id=category, bbox=box))
    categories = [dict(id=n, name=name) for n, name in enumerate([*CLASSES, 'tram'])]
    document = dict(images=images, annotations=boxes, categories=categories)
    (folder / 'coco.json').write_text(json.dumps(document))
    return folder / 'coco.json'


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path)


def generate(source, name='qa', **options):
    generate_questions(source, out := source.with_name(f'{name}.jsonl'), **options)
    return read_rows(out)


def assert_balanced(rows):
    answers = defaultdict(Counter)
    for row in (row for row in rows if 'choices' in row):
        answers[(row.get('drive'), row['question'], *row['choices'])][row['answer']] += 1
    assert answers
    for (_, _, *choices), counts in answers.items():
        assert sorted(counts) == sorted(choices) and len(set(counts.values())) == 1


@pytest.mark.parametrize('seed', range(3))
def test_each_wording_has_its_answers_equally_often_in_each_drive(tmp_path, seed):
    rows = generate(write_coco(tmp_path, seed=seed), seed=seed, per_clip=8)
    assert_balanced(rows)
    assert {row['drive'] for row in rows} == {'a', 'b'} and 480 <= len(rows) < 490
    assert {row['tag'] for row in rows} >= {'presence', 'place', 'count', 'description'}
    told = Counter((row['drive'], row['answer']) for row in rows if 'choices' not in row)
    assert set(told.values()) == {1}


def test_the_answers_agree_with_the_boxes(coco):
    boxes, checked = defaultdict(list), Counter()
    for each in json.loads(coco.read_text())['annotations']:
        boxes[each['image_id'], each['category_id']].append(each['bbox'])
    for row in generate(coco, kinds=['presence', 'count']):
        text = row['question'].lower().replace('right now', '')
        category = next(n for n, name in enumerate(('car', 'pedes', 'scooter')) if name in text)
        own = boxes[int(row['images'][0][-8:-4]), category]
        if 'left' in text:
            own = [box for box in own if box[0] < WIDTH / 2]
        elif 'right' in text:
            own = [box for box in own if box[0] + box[2] > WIDTH / 2]
        expected = f'{len(own)}.' if row['tag'] == 'count' else 'Yes.' if own else 'No.'
        assert row['answer'] == expected, row
        checked[category] += 1
    assert len(checked) == 3


def test_the_table_is_ordinary_and_seeded_and_has_the_users_names(coco):
    rows = generate(coco)
    assert rows == generate(coco, 'again') != generate(coco, 'other', seed=1)
    records = read_records(coco.with_name('qa.jsonl'))
    assert len(records) == len(rows) and records[0].fields['findings'].paths == (str(coco),)
    text = ' '.join(row['question'] for row in rows)
    assert 'an e-scooter {0} (x|y)' in text and 'tram' not in text


def test_it_needs_no_torch_and_no_hash_seed(coco):
    program = (
        'import sys, mmengine; own = set(sys.modules); '  # mmengine 0.10.6 imports torch itself
        'from hopmm.cli import main; main(sys.argv[1:]); print("torch" in set(sys.modules) - own)'
    )
    command = [sys.executable, '-c', program, 'data', 'generate', coco, '--out']
    done = subprocess.run([*command, coco.with_name('new.jsonl')], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == 'False', done.stderr
    assert read_rows(coco.with_name('new.jsonl')) == generate(coco)


def test_an_avoided_wording_is_used_for_no_class(coco):
    def bare(rows):
        return [x for x in rows if re.fullmatch(r'Is there a (car|pedestrian)\?', x['question'])]

    assert bare(generate(coco, kinds=['presence'], per_clip=50))
    row = dict(images=[], question='is there an  Ambulance ?', answer='No.')
    avoid = [write_rows(coco.with_name('test.jsonl'), [row])]
    assert not bare(generate(coco, 'rest', kinds=['presence'], per_clip=50, avoid=avoid))


def test_every_built_in_question_is_well_formed_in_many_wordings():
    patterns = [x for name, x in vars(wordings).items() if name.isupper() and name[0] != '_']
    for pattern in [*wordings.PRESENCE.values(), *(x for x in patterns if isinstance(x, str))]:
        fact, draw = Fact(pattern, '', ('car', 'owl')), random.Random(0)
        texts = {fact.worded(draw, ['Red.', 'Green.']) for _ in range(400)}
        assert len(texts) > 40
        assert not [x for x in texts if re.search(r'[(){}|@]|  | [,.?]|a owl|[^.?]$', x)]


def test_cameras_are_balanced_apart_and_two_splits_numbered_frames_are_two_drives(coco):
    document = json.loads(coco.read_text())
    for image in document['images']:
        name = f'{("front", "rear")[image["id"] % 2]}/{image["id"]:04}.png'
        (path := coco.parent / name).parent.mkdir(exist_ok=True)
        (coco.parent / 'images' / image['file_name']).rename(path)
        image['file_name'] = name
    for source in (coco, other := coco.with_name('val.json')):
        source.write_text(json.dumps(document))
    rows = generate(coco)
    assert_balanced([row | {'drive': row['cameras'][0]} for row in rows])
    assert len({row['drive'] for row in rows + generate(other, 'val')}) == 2


def test_a_plugin_adds_a_kind(coco, monkeypatch):
    @in_every_frame
    def busy(frame, classes):
        yield Fact('Is it (busy|crowded)?', 'Yes.' if len(frame.things) > 2 else 'No.')

    monkeypatch.setitem(QUESTIONS.module_dict, 'busy', busy)
    rows = generate(coco, kinds=['busy'])
    assert {row['question'] for row in rows} == {'Is it busy?', 'Is it crowded?'}
    assert_balanced(rows)


def test_a_table_of_label_maps_gives_ground_and_no_counts(tmp_path):
    (tmp_path / 'classes.txt').write_text('road\nsidewalk\npedestrian')
    rows = []
    for number in range(4):
        labels = np.zeros((HEIGHT, WIDTH), np.uint8)
        labels[:, 100:] = 1
        labels[30:70, 30 + 120 * (number % 2) :][:, :20] = 2
        Image.fromarray(labels).save(tmp_path / f'map{number}.png')
        Image.new('RGB', (WIDTH, HEIGHT)).save(tmp_path / f'{number}.jpg')
        rows.append(dict(images=[f'{number}.jpg'], findings=f'map{number}.png', speed=number))
    rows = generate(write_rows(tmp_path / 'frames.jsonl', rows))
    assert 'count' not in {row['tag'] for row in rows}
    grounds = {(x['speed'], x['answer']) for x in rows if x['answer'] in ('Road.', 'Sidewalk.')}
    assert grounds == {(0, 'Road.'), (1, 'Sidewalk.'), (2, 'Road.'), (3, 'Sidewalk.')}


def test_yolos_class_names_are_found_from_the_table_wherever_the_yaml_is(tmp_path, capsys):
    for number in range(4):
        for kind in ('images', 'labels'):
            (tmp_path / 'set' / kind).mkdir(parents=True, exist_ok=True)
        Image.new('RGB', (WIDTH, HEIGHT)).save(tmp_path / f'set/images/{number}.jpg')
        if number:
            (tmp_path / f'set/labels/{number}.txt').write_text('0 0.2 0.5 0.1 0.3' * (number % 2))
    (tmp_path / 'mine.yaml').write_text('path: set\ntrain: images\nnames: [tractor]')
    out = tmp_path / 'out' / 'qa.jsonl'
    printed = output_of(capsys, 'data', 'generate', tmp_path / 'mine.yaml', '--out', out)
    assert '1 clips have no annotation' in printed
    assert 'tractor' in output_of(capsys, 'data', 'check', out)


def test_bad_input_is_named_and_nothing_is_overwritten(coco, capsys):
    def error(source, *flags, out='qa.jsonl'):
        return error_of(capsys, 'data', 'generate', source, '--out', coco.with_name(out), *flags)

    assert 'there are presence, place' in error(coco, '--kinds', 'colour')
    assert 'above 0' in error(coco, '--per-clip', '0')
    assert 'under 180' in error(coco, '--field-of-view', '190')
    assert 'end its name in .jsonl' in error(coco, out='qa.csv')
    assert 'raw footage needs --model' in error(coco.with_name('images'))
    assert 'no question has different, certain answers' in error(coco, '--kinds', 'motion')
    table = write_rows(coco.with_name('t.jsonl'), [dict(images=['images/a_0000.png'])])
    assert 'line 1: "findings" is missing' in error(table)
    (coco.with_name('images') / 'b_0007.png').write_text('no picture')
    assert 'b_0007.png' in error(coco) and not coco.with_name('qa.jsonl').exists()
    assert len(generate_questions(coco, coco.with_name('a.jsonl'), max_bad_clips=1).skipped) == 1
    coco.with_name('qa.jsonl').write_text('corrections')
    with pytest.raises(UserError, match='exists'):
        generate(coco)


def test_a_bdd100k_frame_without_labels_is_not_taken_for_empty(coco):
    car = dict(category='car', box2d=dict(x1=10, y1=40, x2=60, y2=80))
    kinds = [dict(labels=[car]), dict(labels=[]), {}]
    frames = [dict(name=f'a_{2 * n:04}.png', **kinds[n % 3]) for n in range(30)]
    (source := coco.with_name('det.json')).write_text(json.dumps(frames))
    out = coco.with_name('qa.jsonl')
    assert generate_questions(source, out).unannotated == 10
    asked = {Path(row['images'][0]).name for row in read_rows(out)}
    assert asked and asked <= {frame['name'] for frame in frames if 'labels' in frame}


def test_a_panoptic_file_is_named_as_one(coco):
    segments = dict(image_id=0, file_name='a_0000.png', segments_info=[dict(id=1, category_id=0)])
    coco.write_text(json.dumps(json.loads(coco.read_text()) | dict(annotations=[segments])))
    with pytest.raises(UserError, match=r'coco\.json: .* panoptic format is not read'):
        generate(coco)


def with_blank_images(folder, names, size):
    for name in names:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new('1', size).save(path, 'PNG')
    return str(folder)


def test_kittis_distances_agree_with_its_lines(tmp_path):
    source = real_data('annotations') / 'kitti/tracking/0001.txt'
    root = with_blank_images(tmp_path, [f'{n:06}.png' for n in range(447)], (1242, 375))
    generate_questions(source, tmp_path / 'qa.jsonl', media_root=root)
    nearest = {}
    for words in map(str.split, source.read_text().splitlines()):
        key, metres = (int(words[0]), words[2]), np.hypot(float(words[13]), float(words[15]))
        nearest[key] = min(nearest.get(key, np.inf), metres)
    rows, checked = read_rows(tmp_path / 'qa.jsonl'), Counter()
    assert_balanced(rows)
    for row in (row for row in rows if re.search(r'\bcar\b', row['question'])):
        metres = [nearest.get((int(Path(image).stem), 'Car')) for image in row['images']]
        if row['answer'] in ('Close.', 'Far.'):
            assert (max(metres) <= 12) if row['answer'] == 'Close.' else min(metres) >= 18
            checked['distance'] += 1
    assert checked['distance'] > 20


@pytest.mark.parametrize('name', ['nuscenes/nuscenes_infos_sample.pkl', 'kitti'])
def test_the_real_data_sets_give_balanced_questions(tmp_path, name):
    generate_questions(real_data('annotations') / name, tmp_path / 'qa.jsonl')
    assert_balanced(read_rows(tmp_path / 'qa.jsonl'))

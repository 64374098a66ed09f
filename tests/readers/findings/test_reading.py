import csv
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hopmm.errors import UserError
from hopmm.media import VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.readers import read_records
from hopmm.readers.findings import reading
from hopmm.readers.findings.cells import ClassNames, PlainText, locate_files
from hopmm.readers.values import as_fields
from hopmm.structures import Frame
from tests.helpers import output_of, write_rows
from tests.layouts import write_video

PIXELS = np.zeros((90, 160, 3), np.uint8)
CAR, CONE = dict(label='car', box=[40, 45, 80, 72]), dict(label='cone', box=[120, 9, 160, 18])
EXPECTED = [[('car', 0.25, 0.5, 0.5, 0.8)], [('cone', 0.75, 0.1, 1.0, 0.2)]]
FORMS = {
    'lists': [[CAR], [CONE]],
    'numbered': [CONE | dict(frame=1), CAR | dict(frame=0)],
    'timed': [CAR | dict(time=0.1), CAR | dict(time=0.6), CONE | dict(time=0.9)],
    'a JSON list': 'own.json',
    'COCO': 'coco/annotations.json',
    'COCO results': 'coco\\results.json',
    'YOLO files': ['yolo/a.txt', 'yolo/b.txt'],
    'YOLO files in a text': 'yolo/a.txt; yolo/b.txt',
    'a YOLO folder': 'yolo',
    'label maps': 'maps/',
}


def read_cell(cell, frames):
    return reading.read_cell(cell, frames, ClassNames())


@pytest.fixture
def folder(tmp_path):
    """A car in a.png and a cone in b.png, in every form."""
    root = tmp_path / 'data'
    for name in ('coco', 'yolo', 'maps'):
        (root / name).mkdir(parents=True)
        (root / name / 'classes.txt').write_text('car\r\ncone\r\n')
    annotations = []
    for number, (name, entry) in enumerate({'a': CAR, 'b': CONE}.items()):
        Image.fromarray(PIXELS + number).save(root / f'{name}.png')
        left, top, right, bottom = entry['box']
        bbox = [left, top, right - left, bottom - top]
        annotations.append(dict(image_id=number + 5, category_id=number + 1, bbox=bbox))
        shares = np.divide([(left + right) / 2, (top + bottom) / 2, *bbox[2:]], [160, 90] * 2)
        (root / 'yolo' / f'{name}.txt').write_text(' '.join(map(str, [number, *shares])))
        labels = np.full((90, 160), 255, np.uint8)
        labels[top:bottom, left:right] = number
        Image.fromarray(labels).save(root / 'maps' / f'{name}.png')
    names = {5: 'data/a.png', 6: 'b.png', 7: 'elsewhere/a.png'}
    images = [dict(id=n, file_name=name, width=160, height=90) for n, name in names.items()]
    categories = [dict(id=1, name='car'), dict(id=2, name='cone')]
    for name, content in {
        'coco/annotations.json': dict(
            images=images, categories=categories, annotations=annotations
        ),
        'coco/results.json': [each | dict(score=0.9) for each in annotations],
        'own.json': FORMS['lists'],
    }.items():
        (root / name).write_text(json.dumps(content), encoding='utf-8-sig')
    return root


def table_with(folder, *cells, column='findings'):
    row = dict(images=['a.png', 'b.png'], times=[0, 1], question='Go?', answer='No.')
    return write_rows(folder / 'table.jsonl', [row | {column: cell} for cell in cells])


def found_in(table, column='findings'):
    record = read_records(table)[0]
    frames = read_footage(record.footage, VideoSampling())
    found = read_cell(record.fields[column], frames)
    return [own and [(f.label, *(round(x, 6) for x in f.bounds)) for f in own] for own in found]


@pytest.mark.parametrize('form', FORMS)
def test_every_form_gives_the_same_findings_in_a_sheet_and_after_converting(form, folder, capsys):
    table = table_with(folder, FORMS[form])
    assert found_in(table) == EXPECTED
    with open(folder / 'table.csv', 'w', newline='') as file:
        row = ['a.png;b.png', '0;1', 'Go?', 'No.', FORMS[form]]
        csv.writer(file).writerows([['images', 'times', 'question', 'answer', 'findings'], row])
    assert found_in(folder / 'table.csv') == EXPECTED
    report = json.loads(output_of(capsys, 'data', 'check', table, '--json'))
    assert report['findings'] == {'car': 1, 'cone': 1}

    output_of(capsys, 'data', 'convert', folder / 'table.csv', folder.parent / 'new/table.jsonl')
    output_of(capsys, 'data', 'split', table, folder / 'x/y', '--shares', 1, 0, 0)
    assert found_in(folder.parent / 'new/table.jsonl') == EXPECTED
    assert found_in(folder / 'x/y/train.jsonl') == EXPECTED


def test_other_columns_and_free_text_stay_as_they_are(folder, capsys):
    output_of(
        capsys,
        'data',
        'convert',
        table_with(folder, 'own.json', column='depth'),
        moved := folder / 'new/table.jsonl',
    )
    assert read_records(moved)[0].fields == {'depth': 'own.json'}
    assert (
        found_in(table_with(folder, 'own.json', column='Findings Radar'), 'Findings Radar')
        == EXPECTED
    )
    output_of(capsys, 'data', 'check', table_with(folder, '[minor] wet road'))


def test_cameras_whose_images_share_a_name_never_share_findings(folder, capsys):
    def found(cell):
        frames = [Frame(PIXELS, 0, camera) for camera in ('front', 'rear')]
        images = ['front/a.png', 'rear/a.png']
        cell = locate_files({'findings': cell}, str(folder), images)['findings']
        return [[finding.label for finding in own] for own in read_cell(cell, frames)]

    for cell, cause in {
        'yolo': 'two of the frames have one name',
        json.dumps([CAR | dict(time=0)]): 'any of the cameras',
    }.items():
        with pytest.raises(UserError, match=cause):
            found(cell)
    for camera, name in {'front': 'a.txt', 'rear': 'b.txt'}.items():
        shutil.copytree(folder / 'yolo', folder / 'labels' / camera)
        shutil.copy(folder / 'yolo' / name, folder / 'labels' / camera / 'a.txt')
    listed = [CAR | dict(frame=0, time=0), CONE | dict(camera='rear', time=0)]
    assert found('labels') == found(listed) == [['car'], ['cone']]

    rows = [dict(images=f'{d}/a.png', question='Go?', findings='yolo') for d in ('.', 'maps')]
    table = write_rows(folder / 'drives.jsonl', rows)
    assert 'would be of both' in output_of(capsys, 'data', 'check', table, status=1)


@pytest.mark.parametrize('cell', ['yolo', 'coco/annotations.json', [CAR | dict(time=1000)]])
def test_a_column_that_meets_no_frame_is_a_problem(cell, folder, capsys):
    for name in 'ab':
        (folder / f'yolo/{name}.txt').rename(folder / f'yolo/{name}.png.txt')
    coco = folder / 'coco/annotations.json'
    coco.write_bytes(coco.read_bytes().replace(b'.png', b'.jpg'))
    assert found_in(table_with(folder, cell)) == [None, None]
    table = table_with(folder, cell, [], [CAR | dict(time=0)])
    for quick in ([], ['--quick']):
        assert 'matches no frame' in output_of(capsys, 'data', 'check', table, *quick, status=1)


def test_milliseconds_are_not_taken_for_a_videos_seconds(folder, capsys):
    write_video(folder / 'drive.mp4')
    row = dict(
        video='drive.mp4', question='Go?', findings=[CAR | dict(time=t) for t in (0, 1, 900)]
    )
    table = write_rows(folder / 'video.jsonl', [row])
    assert '"time" 900, and the video ends' in output_of(capsys, 'data', 'check', table, status=1)


def test_a_frame_takes_the_findings_of_its_nearest_moment_and_each_object_once(folder):
    close = [CAR | dict(time=0), CAR | dict(time=0.04), CONE | dict(time=0.02)]
    assert found_in(table_with(folder, close)) == [[*EXPECTED[0], *EXPECTED[1]], None]


def test_data_check_names_each_bad_row_and_its_cause(folder, capsys):
    shutil.copy(folder / 'coco/results.json', folder / 'results.json')
    (folder / 'pixels.txt').write_text('0 0.5 0.5 0.1 0.1\n\n0 40 45 80 72')
    (folder / 'cut.json').write_text('{"images": [')
    faults = {
        'lost.json': 'no .*lost.json',
        'results.json': 'copy the file that does to .*annotations.json',
        'cut.json': 'cut.json: Expecting value: line 1',
        'yolo/a.txt': '1 file.s. of findings for 2 frames',
        'yolo/a.txt;pixels.txt': 'pixels.txt: line 3: cannot read .* in shares of the frame',
        'a.png;b.png': 'a.png: a label map holds one class number a pixel',
        '': 'it is empty',
        json.dumps([CAR]): 'could be of any of the 2 frames',
        json.dumps([CAR | dict(frame=2)]): '"frame" is 2',
        json.dumps([[dict(label='car', bbox=[1, 2, 3, 4])], []]): "no key 'bbox'",
        json.dumps([[CAR | dict(box=[40, 45, 20, 10])], []]): 'ends before it starts',
        json.dumps([[CAR | dict(box=[400, 45, 420, 50])], []]): 'outside the frame of 160 x 90',
        json.dumps([[CAR | dict(score=90)], []]): '"score" must be from 0 to 1',
        json.dumps([[CAR | dict(score=None)], []]): '"score" must be a number, not None',
        json.dumps([[CAR | dict(score=float('nan'))], []]): '"score" must be a number, not nan',
    }
    table = table_with(folder, *faults)
    problems = json.loads(output_of(capsys, 'data', 'check', table, '--json', status=1))['problems']
    assert len(problems) == len(faults)
    for line, (problem, cause) in enumerate(zip(problems, faults.values(), strict=True), start=1):
        assert re.search(f'line {line}: "findings": .*{cause}', problem)
    assert 'lost.json' in output_of(capsys, 'data', 'check', table, '--quick', status=1)


def test_an_empty_file_says_nothing_was_found_and_a_missing_one_says_nothing(folder, capsys):
    (folder / 'yolo/b.txt').write_text('')
    assert found_in(table_with(folder, 'yolo')) == [EXPECTED[0], []]
    for lost in ('yolo/b.txt', 'maps/b.png'):
        (folder / lost).unlink()
        assert found_in(table := table_with(folder, lost[:4])) == [EXPECTED[0], None]
        assert '1 frames with no file or time' in output_of(capsys, 'data', 'check', table)


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16'])
def test_a_file_is_found_whatever_its_suffixs_case_its_accents_and_its_neighbours(encoding, folder):
    (folder / 'maps/notes.txt').write_text('')
    assert found_in(table_with(folder, 'maps')) == EXPECTED
    Image.fromarray(PIXELS).save(folder / 'yolo/caf\u00e9.png')
    (folder / 'yolo/cafe\u0301.TXT').write_text('1 0.5 0.5 0.1 0.1\n', encoding)
    cell = locate_files({'findings': 'yolo'}, str(folder), [str(folder / 'yolo/caf\u00e9.png')])
    assert read_cell(cell['findings'], [Frame(PIXELS)])[0][0].label == 'cone'


@pytest.mark.parametrize(
    ('labels', 'file', 'names'),
    [
        ('labels/train', 'data.yaml', 'names:\n  0: car\n  1: cone'),
        ('valid/labels', 'data.yaml', 'nc: 2\nnames: [car, cone]'),
        ('labels', 'classes.txt', 'car\ncone'),
        ('obj_train_data', 'obj.names', 'car\ncone'),
    ],
)
def test_yolo_takes_its_names_from_its_own_data_set_only(labels, file, names, folder):
    (folder / 'yolo/classes.txt').unlink()
    shutil.copytree(folder / 'yolo', folder / labels)
    (folder / file).write_text(names)
    assert found_in(table_with(folder, labels)) == EXPECTED
    for cell in ('yolo', *([CAR | dict(label=zero, frame=0)] for zero in (0, '0'))):
        with pytest.raises(UserError, match='class 0 has no name'):
            found_in(table_with(folder, cell))


def test_the_first_wording_takes_only_yolos_and_a_lists_gaps_for_empty_frames(folder):
    for lost in ('yolo/b.txt', 'maps/b.png'):
        (folder / lost).unlink()
    frames = [Frame(PIXELS, time) for time in (0, 5)]
    for cell, last in (('yolo', []), ([CAR | dict(time=0)], []), ('maps', None)):
        cell = locate_files({'findings': cell}, str(folder), ['a.png', 'b.png'])['findings']
        assert reading.read_cell(cell, frames, ClassNames(), gap=[])[1] == last


def test_mmdets_inferencer_is_read(folder):
    for number, (name, entry) in enumerate({'a': CAR, 'b': CONE}.items()):
        output = dict(labels=[number], scores=[0.9], bboxes=[entry['box']])
        (folder / f'coco/{name}.json').write_text(json.dumps(output))
    assert found_in(table_with(folder, 'coco')) == EXPECTED


def test_a_field_takes_the_same_list_and_only_a_callers_path_is_opened(folder):
    fields = as_fields([f'findings={json.dumps([CAR])}', 'speeds=[1, 2]'])
    assert fields == {'findings': [CAR], 'speeds': '[1, 2]'}
    path = str(folder / 'yolo/a.txt')
    assert (
        read_cell(locate_files({'findings': path}, '', [])['findings'], [Frame(PIXELS)])[0][0].label
        == 'car'
    )
    for cell in (path, locate_files({'findings': PlainText(path)}, '', [])['findings']):
        with pytest.raises(UserError, match='may be opened here'):
            read_cell(cell, [Frame(PIXELS)])


def test_a_label_may_have_a_joiner_and_no_other_invisible_character():
    word = 'تاکسی\u200cرانی'  # noqa: RUF001
    ((found,),) = read_cell([CAR | dict(label=word)], [Frame(PIXELS)])
    assert found.label == word
    with pytest.raises(UserError, match='printable'):
        read_cell([CAR | dict(label='car\u202e')], [Frame(PIXELS)])


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)
KEYS = ['label', 'box', 'score', 'track', 'distance', 'attributes', 'frame', 'time', 'camera']


@given(st.dictionaries(st.sampled_from(KEYS), ANY, max_size=2))
def test_any_entry_gives_a_sound_finding_or_a_message(changes):
    try:
        (found,) = read_cell([CAR | changes], [Frame(PIXELS, time=0)])
    except UserError as error:
        assert '\n' not in str(error)
    else:
        assert found or 'time' in changes
        assert all(0 <= x <= 1 for f in found or () for x in (*f.box, f.score))

import csv
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hopmm.errors import HopmmWarning, UserError
from hopmm.findings.cells import PlainText, locate_files
from hopmm.findings.reading import read_cell
from hopmm.findings.yolo import read_yolo
from hopmm.media import VideoSampling
from hopmm.media.loading import read_footage
from hopmm.readers import read_records
from hopmm.readers.values import as_fields
from hopmm.structures import Frame
from tests.helpers import output_of, write_rows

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
    return [[(f.label, *(round(x, 6) for x in f.bounds)) for f in each] for each in found]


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
        'coco/annotations.json': 'no "file_name" in it is a.png or ends in front/a.png',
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


def test_findings_that_meet_no_frame_are_reported(folder, capsys):
    (folder / 'maps/README.txt').write_text('Made on Monday.')
    assert found_in(table_with(folder, 'maps')) == EXPECTED
    for name in 'ab':
        (folder / f'yolo/{name}.txt').rename(folder / f'yolo/frame_{name}.txt')
    report = output_of(capsys, 'data', 'check', table_with(folder, 'yolo'), status=1)
    assert 'gives no frame a finding' in report
    with pytest.warns(HopmmWarning, match='in seconds'):
        assert found_in(table_with(folder, [CAR | dict(time=1000)])) == [[], []]
    close = [CAR | dict(time=0), CAR | dict(time=0.04), CONE | dict(time=0.02)]
    assert found_in(table_with(folder, close)) == [[*EXPECTED[0], *EXPECTED[1]], []]


def test_data_check_names_each_bad_row_and_its_cause(folder, capsys):
    shutil.copy(folder / 'coco/results.json', folder / 'results.json')
    (folder / 'pixels.txt').write_text('0 0.5 0.5 0.1 0.1\n\n0 40 45 80 72')
    (folder / 'cut.json').write_text('{"images": [')
    faults = {
        'lost.json': 'no .*lost.json',
        'results.json': 'copy the file that does to .*annotations.json',
        'cut.json': 'cut.json: Expecting value: line 1',
        'yolo/a.txt': '1 file.s. of findings for 2 frames',
        'yolo/a.txt;pixels.txt': 'pixels.txt: line 3: 80 is no share',
        'a.png;b.png': 'a.png: a label map holds one class number a pixel',
        '': 'it is empty',
        json.dumps([CAR]): 'could be of any of the 2 frames',
        json.dumps([CAR | dict(frame=2)]): '"frame" is 2',
        json.dumps([[dict(label='car', bbox=[1, 2, 3, 4])], []]): "no key 'bbox'",
        json.dumps([[CAR | dict(box=[40, 45, 20, 10])], []]): 'ends before it starts',
        json.dumps([[CAR | dict(box=[400, 45, 420, 50])], []]): 'outside the frame of 160 x 90',
        json.dumps([[CAR | dict(score=90)], []]): '"score" must be from 0 to 1',
    }
    table = table_with(folder, *faults)
    problems = json.loads(output_of(capsys, 'data', 'check', table, '--json', status=1))['problems']
    assert len(problems) == len(faults)
    for line, (problem, cause) in enumerate(zip(problems, faults.values(), strict=True), start=1):
        assert re.search(f'line {line}: "findings": .*{cause}', problem)
    assert 'lost.json' in output_of(capsys, 'data', 'check', table, '--quick', status=1)


def test_a_folder_needs_every_label_map_and_no_yolo_file_for_an_empty_frame(folder):
    (folder / 'yolo/b.txt').unlink()
    assert found_in(table_with(folder, 'yolo')) == [EXPECTED[0], []]
    (folder / 'maps/b.png').unlink()
    with pytest.raises(UserError, match=r'no file .*maps/b\.png'):
        found_in(table_with(folder, 'maps'))
    (folder / 'yolo/classes.txt').unlink()
    with pytest.raises(UserError, match='class 0 has no name'):
        found_in(table_with(folder, 'yolo'))


def test_coco_masks_tracks_and_attributes_are_kept(folder):
    coco = json.loads((folder / 'coco/annotations.json').read_bytes())
    extras = dict(
        attributes=dict(track_id=3, rotation=0.0, occluded=False, braking=True, colour='red')
    )
    coco['annotations'][0] |= dict(extras, segmentation=[[40, 45, 80, 45, 40, 72]])
    (folder / 'own.json').write_text(json.dumps(coco))
    cell = locate_files({'findings': 'own.json'}, str(folder), ['data/a.png'])['findings']
    ((car,),) = read_cell(cell, [Frame(PIXELS)])
    assert (car.track, car.attributes) == ('3', ('braking', 'colour red'))
    assert car.mask.mean() == pytest.approx(0.25 * 0.3 / 2, rel=0.05)


@pytest.mark.parametrize(
    ('ending', 'score', 'track'),
    [
        ('', 1, None),
        ('0.75', 0.75, None),
        ('12', 1, '12'),
        ('0.75 12', 0.75, '12'),
        ('2', 1, '2'),
        ('0.75 1', 0.75, '1'),
    ],
)
@pytest.mark.parametrize('shape', ['0.5 0.5 0.5 0.5', '.25 .25 .75 .25 .75 .75 .25 .75'])
def test_a_yolo_box_or_polygon_may_end_in_a_score_and_a_track(shape, ending, score, track):
    (finding,) = read_yolo(f'2 {shape} {ending}\n', str, '0 .1 .1 .1 .1 .9 3')
    assert (finding.label, finding.score, finding.track) == ('2', score, track)
    assert finding.bounds == pytest.approx((0.25, 0.25, 0.75, 0.75), abs=0.01)


def test_a_polygons_last_1_is_a_corner_if_its_neighbours_show_so():
    line = '0 0 0.5 0.5 0.5 0.5 1 0 1'
    (finding,) = read_yolo(line, str, '0 0.1 0.1 0.2 0.1 0.2 0.3')
    assert finding.track is None and finding.mask.mean() == pytest.approx(0.25, abs=0.01)
    with pytest.raises(UserError, match='corner or a track'):
        read_yolo(line, str)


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


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)
KEYS = ['label', 'box', 'score', 'track', 'distance', 'attributes', 'frame', 'time', 'camera']


@pytest.mark.filterwarnings('ignore::hopmm.errors.HopmmWarning')
@given(st.dictionaries(st.sampled_from(KEYS), ANY, max_size=2))
def test_any_entry_gives_a_sound_finding_or_a_message(changes):
    try:
        (found,) = read_cell([CAR | changes], [Frame(PIXELS, time=0)])
    except UserError as error:
        assert '\n' not in str(error)
    else:
        assert found or 'time' in changes
        assert all(0 <= x <= 1 for f in found for x in (*f.box, f.score))

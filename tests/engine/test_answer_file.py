"""Which saved answers a rerun keeps."""

import hashlib
import json
import os
import time
from pathlib import Path
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch import nn

from hopmm import UserError
from hopmm.engine.answer_file import AnswerFile
from hopmm.engine.fingerprints import fingerprint_of
from hopmm.readers import read_records
from hopmm.structures import Prediction
from tests.helpers import read_rows, write_rows
from tests.layouts import write_json, write_picture

OUT, BOX = Path('out.jsonl'), '0 .5 .5 .2 .2'


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in 'abc':
        write_picture(Path(f'front/{name}.png'))


def write_table(images='front/{}.png', **cells):
    rows = [dict(id=n, images=images.format(n), question='Go?', answer='No.') for n in 'abc']
    cells_of = lambda name: {key: cell.format(name) for key, cell in cells.items()}  # noqa: E731
    write_rows(Path('t.jsonl'), [row | cells_of(row['id']) for row in rows])


def answered(table='t.jsonl', model='m', **options):
    """Runs a test, and returns the ids that needed an answer."""
    records = read_records(table)
    file = AnswerFile(OUT, records, model, False, **options)
    kept = file.resume([[index] for index in range(len(records))])
    file.finish({index: Prediction('No.') for index in range(len(records))})
    return ''.join(record.id for index, record in enumerate(records) if index not in kept)


def write(path, text=BOX):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def touch(path, seconds=1):
    os.utime(path, (time.time() + seconds,) * 2)


@pytest.mark.parametrize('name', ['{}.png', '{}.mp4'])
def test_replaced_footage(name):
    for each in 'abc':
        write(name.format(each), 'never decoded')
    write_table(name)
    assert [answered(), answered()] == ['abc', '']
    write(name.format('b'), 'just as long.')
    touch(name.format('b'), -1000)
    assert [answered(), answered()] == ['b', '']


def test_a_replaced_member_of_a_zip_or_parquet_file():
    write_table('all.zip/{}.png')
    for contents, expected in [('123', 'abc'), ('123', ''), ('143', 'b')]:
        with ZipFile('all.zip', 'w') as archive:
            for name, content in zip('abc', contents, strict=True):
                archive.writestr(f'{name}.png', content)
        touch('all.zip', int(contents))
        assert answered() == expected
    for contents, expected in [('123', 'abc'), ('123', ''), ('143', 'b')]:
        images = [{'bytes': content.encode(), 'path': 'x.png'} for content in contents]
        columns = dict(id=list('abc'), image=images, question=['Go?'] * 3, answer=['No.'] * 3)
        pq.write_table(pa.table(columns), 't.parquet')
        touch('t.parquet', int(contents))
        assert answered('t.parquet') == expected


@pytest.mark.parametrize('folder', ['labels', 'labels/front'])
def test_a_detector_run_again_into_its_folder(folder):
    write_table(findings='labels')
    write(f'{folder}/a.txt'), write(f'{folder}/b.txt'), write(f'{folder}/classes.txt', 'car')
    assert [answered(), answered()] == ['abc', '']
    write(f'{folder}/a.txt', f'{BOX} 0.9')
    assert answered() == 'a'
    write(f'{folder}/c.txt'), write(f'{folder}/other.txt')
    assert answered() == 'c'
    os.remove(f'{folder}/b.txt')
    assert answered() == 'b'
    write(f'{folder}/classes.txt', 'lorry')
    assert answered() == 'ac'


@pytest.mark.parametrize('cell', ['masks', 'masks/{}.png'])
def test_label_maps_and_their_classes(cell):
    write_table(findings=cell)
    for name in 'abc':
        write(f'masks/{name}.png', 'never decoded')
    answered()
    touch('masks/c.png')
    assert answered() == 'c'
    write('masks/classes.txt', 'road')
    assert answered() == 'abc'


@pytest.mark.parametrize('file', ['annotations.json', 'results.json'])
def test_one_coco_file_for_all_rows(file):
    def export(names, label, seconds):
        images = [dict(id=name, file_name=f'{name}.png') for name in 'abc']
        boxes = [
            dict(id=number, image_id=name, category_id=1, bbox=[0, 0, 9, 9])
            for number, name in enumerate(names)
        ]
        categories = [dict(id=1, name=label)]
        write_json(
            Path('annotations.json'), dict(images=images, categories=categories, annotations=boxes)
        )
        touch('annotations.json', seconds)
        if label == 'car':
            touch(write_json(Path('results.json'), boxes), seconds)
        return answered()

    write_table(findings=file)
    assert export('bc', 'car', 1) == 'abc'
    assert export('ac', 'car', 2) == 'ab'
    assert export('ac', 'bus', 3) == 'ac'


def write_first_version(choices):
    """Writes the answers as hopmm did before a row had `files`."""
    folder, rows = os.stat('labels'), []
    for name, own in zip('abc', choices, strict=True):
        shown = ['Go?', [], {'findings': 'labels'}, [os.path.realpath(f'front/{name}.png')]]
        shown += [[None, None, [], []], [folder.st_mtime_ns, folder.st_size], *[own] * bool(own)]
        digest = hashlib.sha256(json.dumps(shown).encode()).hexdigest()[:12]
        rows.append(dict(id=name, answer='No.', format_version=1, model='m', input=digest))
    write_rows(OUT, rows)


def test_first_version_answers_hold_until_their_files_or_their_prompt_change():
    write_table(findings='labels')
    write('labels/a.txt')
    choices = [[], ['Yes.', 'No.'], []]
    write_first_version(choices)
    assert answered(choices=choices, list_choices=False) == ''
    assert [answered(choices=choices), answered(choices=choices)] == ['b', '']
    write_first_version(choices)
    assert answered(choices=choices) == 'b'
    write_first_version(choices)
    touch('labels/a.txt'), touch('front/c.png')
    assert answered(choices=choices, list_choices=False) == 'ac'


def test_listing_the_choices_makes_no_other_model():
    model, cfg = nn.Linear(2, 2), {'type': 'HoP'}
    for wrap in (lambda settings: settings, lambda settings: [settings, None]):
        name = fingerprint_of(model, wrap(cfg))
        assert name == fingerprint_of(model, wrap(cfg | {'list_choices': False}))
        assert name != fingerprint_of(model, wrap(cfg | {'max_new_tokens': 1}))


def test_each_row_and_a_refusal_name_the_checkpoint():
    write_table()
    answered(checkpoint='run/iter_9')
    assert [row['checkpoint'] for row in read_rows(OUT)] == ['run/iter_9'] * 3
    with pytest.raises(UserError, match='go on with the checkpoint run/iter_9; or delete it'):
        answered(model='other', checkpoint='run/best')

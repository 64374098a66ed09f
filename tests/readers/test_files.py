"""Encodings, merged cells, limits, and files inside parquet."""

import json
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hopmm import UserError
from hopmm.apis.data.checking import check_data
from hopmm.apis.data.rewriting import split_records
from hopmm.evaluation.files import score_files
from hopmm.media import VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.readers import RecordFile, read_records
from hopmm.readers.rows import workbook
from hopmm.readers.table import write_table
from tests.helpers import write_rows
from tests.layouts import number_of, write_json, write_picture, write_video
from tests.readers.test_conversations import llava, messages
from tests.readers.test_spreadsheets import read, write_book, write_csv


@pytest.mark.parametrize(
    ('encoding', 'question'),
    [
        ('cp1251', 'Есть ли впереди пешеходный переход?'),
        ('cp1252', 'Où est le piéton ?'),
        ('gbk', '前方有行人吗'),
        ('cp932', '左折できますか'),
        ('ascii', 'Is +AGEAYgBj- or ~{<:Ky2;S{#,NpJ)l6HK!#~} on the sign?'),
    ],
)
def test_the_encoding_is_detected(tmp_path, encoding, question):
    path = write_csv(tmp_path / 't.csv', [['question', 'answer'], [question, '1']], encoding)
    assert read(path)[0].question == question


def test_a_letter_at_the_end_of_a_long_file_counts(tmp_path):
    grid = [['question', 'answer'], *[['Go? ' * 1000, 'No.']] * 100, ['Where?', 'Straße']]
    assert read(write_csv(tmp_path / 't.csv', grid))[-1].references == ['Straße']


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('t.jsonl', '{"question": "Go?", "answer": "No."}\r\n'),
        ('t.json', '{\n "question": "Go?",\n "answer": "No."\n}'),
        ('t.csv', '"question","answer"\r\nGo?,No.\r\n'),
    ],
)
def test_joined_files_with_byte_order_marks(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode('utf-8-sig') * 3)
    assert [record.references for record in read(tmp_path / name)] == [['No.']] * 3


def test_a_guessed_encoding_is_named_and_a_given_one_is_used(tmp_path):
    answer = 'Нельзя, впереди пешеходы'
    grid = [['id', 'images', 'question', 'answer'], ['a', '', 'Go?', answer]]
    path = write_csv(tmp_path / 't.csv', grid, 'cp1251')
    assert 'Windows-1251' in str(RecordFile(path).notes)
    named = RecordFile(path, encoding='cp1251')
    assert not named.notes and next(named.records()).references == [answer]
    for encoding, message in [('utf-8', 'not text in utf-8'), ('klingon', 'unknown encoding')]:
        with pytest.raises(UserError, match=message):
            read(path, encoding=encoding)
    assert not RecordFile(write_csv(tmp_path / 'u.csv', grid)).notes
    (card,) = score_files([path], path)
    assert sum('Windows-1251' in note for note in card.notes) == 2
    (card,) = score_files([path], tmp_path / 'u.csv', predictions_encoding='cp1251')
    assert list(card.answers) == [answer]


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(['video', 'start', 'end', 'question', 'answer', 'drive'])
    book.active.append(['v.mp4', 2, 4, 'A?', 'a', 'monday'])
    book.active.append([None, None, None, 'B?', 'b'])
    book.active.append([])
    book.active.append(['w.mp4', None, None, 'C?', 'c'])
    for cells in ('A2:A4', 'B2:B4', 'C2:C4', 'F2:F4', 'D3:D4', 'E3:E4'):
        book.active.merge_cells(cells)
    book.save(tmp_path / 't.xlsx')
    assert [(r.question, *r.footage[2:4], r.drive) for r in read(tmp_path / 't.xlsx')] == [
        ('A?', 2, 4, 'monday'),
        ('B?', 2, 4, 'monday'),
        ('C?', None, None, None),
    ]


def test_a_workbooks_empty_last_cell_is_an_empty_answer(tmp_path):
    path = write_book(tmp_path / 'p.xlsx', answers=[['id', 'answer'], ['a', 'Yes'], ['b', None]])
    rows = [{'id': name, 'question': 'Go?', 'answer': 'Yes'} for name in 'ab']
    (card,) = score_files([path], write_rows(tmp_path / 'r.jsonl', rows))
    assert list(card.answers) == ['Yes', '']


@pytest.mark.parametrize('run', [b'x' * 20, b'x</t></r><r><t>xxxxx'])
def test_a_workbook_past_a_limit_is_refused(tmp_path, monkeypatch, run):
    small = write_book(tmp_path / 's.xlsx', qa=[['question', 'answer'], ['Go?', 'HUGE']])
    with ZipFile(small) as source, ZipFile(tmp_path / 't.xlsx', 'w', ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'HUGE', run * 100_000))
    with pytest.raises(UserError, match=r't\.xlsx: a cell .* limit of 1 MB'):
        read(tmp_path / 't.xlsx')
    monkeypatch.setattr(workbook, 'MAX_WORKBOOK_BYTES', 1_000_000)
    with pytest.raises(UserError, match='2 MB once unpacked, and the limit is 1 MB'):
        read(tmp_path / 't.xlsx')


def test_lines_that_are_lists_are_told_to_be_objects(tmp_path):
    path = write_rows(tmp_path / 't.jsonl', [['question', 'answer'], ['Go?', 'No.']])
    with pytest.raises(UserError, match=r'line 1: .*each line must be an object'):
        read(path)


@pytest.mark.parametrize(
    'to_row',
    [
        lambda cell: {'image': cell, 'question': 'Go?', 'answer': 'No.'},
        lambda cell: {'image': cell['bytes'], 'question': 'Go?', 'answer': 'No.'},
        lambda cell: {'images': [cell], 'messages': messages('<image>Go?', 'No.')},
        lambda cell: {'videos': [[cell]], 'messages': messages('<video>Go?', 'No.')},
    ],
)
def test_images_inside_parquet_are_checked_split_and_converted(tmp_path, to_row):
    numbers, rows = [1, 2, 3, 1, 4], []
    for number in numbers:
        write_picture(tmp_path / 'a.png', number)
        rows.append(to_row({'bytes': (tmp_path / 'a.png').read_bytes(), 'path': 'a.png'}))
    path = tmp_path / 't.parquet'
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    report = check_data(RecordFile(path))
    assert (report['images'], report['problems']) == (4, [])
    for part in split_records(read_records(path), {'a': 1, 'b': 1}, 'clip').values():
        assert len({'0', '3'} & {record.id for record in part}) != 1
    write_table(tmp_path / 'out' / 't.jsonl', read_records(path))
    converted = read_records(tmp_path / 'out' / 't.jsonl')
    frames = [read_footage(record.footage, VideoSampling())[0] for record in converted]
    assert [number_of(frame.pixels) for frame in frames] == numbers


def test_a_video_inside_parquet_and_a_path_that_leads_nowhere(tmp_path):
    write_video(tmp_path / 'v.mp4')
    row = {'video': {'bytes': (tmp_path / 'v.mp4').read_bytes(), 'path': None}, 'question': 'Go?'}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / 't.parquet')
    (record,) = read_records(tmp_path / 't.parquet', needs_answers=False)
    assert len(read_footage(record.footage, VideoSampling(3))) == 3
    rows = [{'image': f't.parquet/{place}', 'question': 'Go?'} for place in ('1/video', '0/other')]
    problems = check_data(RecordFile(write_rows(tmp_path / 't.jsonl', rows)))['problems']
    assert ['holds no bytes there' in problem for problem in problems] == [True, True]


def test_lingoqa_as_csv(tmp_path):
    grid = [['Question ID', 'segment_id', 'images', 'question', 'answer']]
    grid += [
        ['q', 's', "['images/s/0.jpg'\n 'images/s/1.jpg']", 'Go?', a] for a in ('No.', 'Wait.')
    ]
    (record,) = read(write_csv(tmp_path / 'val.csv', grid))
    assert (record.id, record.references) == ('q_s', ['No.', 'Wait.'])
    assert record.footage.images == (f'{tmp_path}/images/s/0.jpg', f'{tmp_path}/images/s/1.jpg')


def test_drivegpt4s_idx_list_numbers_its_frames(tmp_path):
    turns = llava('What now?\n<video>', 'It stops.', 'Why?', 'for a bus.')
    row = {'id': 'x', 'image': 'test_7.png', 'idx_list': [0, 4], 'conversations': turns}
    first, _ = read(write_json(tmp_path / 't.json', [row]))
    assert first.footage.images == tuple(
        f'{tmp_path}/BDD_X_imgs_select/test_7_{n}.png' for n in (0, 4)
    )


def test_drivelms_empty_question_keeps_its_id_in_every_layout(tmp_path):
    cameras = [f'CAM_{end}{side}' for end in ('FRONT', 'BACK') for side in ('', '_LEFT', '_RIGHT')]
    paths = {camera: f'samples/{camera}/a.jpg' for camera in cameras}
    frame = {'image_paths': paths, 'QA': {'planning': [{'Q': '', 'A': ''}, {'Q': 'Go?', 'A': ''}]}}
    (tmp_path / 'val.json').write_text(json.dumps({'s': {'key_frames': {'f': frame}}}))
    rows = [
        {'id': f's_f_{n}', 'image': [*paths.values()], 'conversations': llava(f'<image>\n{q}', '')}
        for n, q in enumerate(['', 'Go?'])
    ]
    write_json(tmp_path / 'llava.json', rows)
    write_table(tmp_path / 'table.jsonl', read(tmp_path / 'val.json', needs_answers=False))
    for name in ('val.json', 'llava.json', 'table.jsonl'):
        file = RecordFile(tmp_path / name)
        records = file.records(needs_files=False, needs_answers=False)
        assert [(r.id, r.question) for r in records] == [('s_f_0', ''), ('s_f_1', 'Go?')]
        assert ['empty questions' in note for note in file.notes] == [True]

import csv
import datetime
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm import UserError
from hopmm.readers import read_records

HEADER = [' ID', 'Images ', 'QUESTION', 'Answer', 'Road type']
ANSWERS = ['None', 'N/A', 'No', '007', 'Café, “left”; go', 'a\nb', '[120, 40]']
ROWS = [[f'0{n}', 'f\\a.jpg; f\\b c.JPG', 'Go?', answer, 'A1'] for n, answer in enumerate(ANSWERS)]


def read(path, **options):
    return read_records(path, needs_files=False, **options)


def write_csv(path, grid, encoding='utf-8', **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(grid)
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def write_book(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(['Notes on this workbook'])
    for name, grid in sheets.items():
        sheet = book.create_sheet(name)
        for row in grid:
            sheet.append(row)
    book.save(path)
    return path


def assert_unharmed(path):
    records = read(path)
    assert [(r.id, *r.references) for r in records] == [(row[0], row[3]) for row in ROWS]
    for record in records:
        assert record.footage.images == (f'{path.parent}/f/a.jpg', f'{path.parent}/f/b c.JPG')
        assert (record.question, record.fields) == ('Go?', {'Road type': 'A1'})


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16', 'cp1252'])
@pytest.mark.parametrize('delimiter', [',', ';', '\t'])
def test_csv_with_a_title_and_empty_rows(tmp_path, encoding, delimiter):
    grid = [
        ['Questions, week 3'],
        [],
        HEADER,
        *ROWS[:2],
        [''] * 5,
        [name.lower() for name in HEADER],
        *ROWS[2:],
        [],
    ]
    assert_unharmed(write_csv(tmp_path / 't.csv', grid, encoding, delimiter=delimiter))


def test_xlsx_json_and_parquet(tmp_path):
    assert_unharmed(write_book(tmp_path / 't.xlsx', qa=[['Title'], [], HEADER, *ROWS, [None]]))
    rows = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    rows = [{**row, 'Images ': ['f\\a.jpg', 'f/b c.JPG']} for row in rows]
    (tmp_path / 't.json').write_text(json.dumps(rows, indent=2))
    assert_unharmed(tmp_path / 't.json')
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / 't.parquet')
    assert_unharmed(tmp_path / 't.parquet')


@given(
    texts=st.lists(st.text('ab é,;"\'\n|\\', min_size=1).map(str.strip).filter(bool), min_size=1),
    delimiter=st.sampled_from(',;\t'),
    line_end=st.sampled_from(['\r\n', '\n']),
)
def test_any_text_survives_in_a_cell(tmp_path_factory, texts, delimiter, line_end):
    grid = [['question', 'answer'], *([text, text] for text in texts)]
    path = tmp_path_factory.mktemp('csv') / 't.csv'
    write_csv(path, grid, 'utf-8-sig', delimiter=delimiter, lineterminator=line_end)
    assert [(r.question, *r.references) for r in read(path)] == [(text, text) for text in texts]


def test_lists_and_times_as_people_and_pandas_write_them(tmp_path):
    grid = [
        ['', 'images', 'video', 'start', 'end', 'question', 'answer'],
        ['0', "['a.jpg', 'b.jpg']", '', '', '', 'Go?', "['Yes.' 'Sure.']"],
        ['1', '["f\\a.jpg" "f\\\\b.jpg"]', '', '', '', 'Go?', 'No.'],
        ['2', '', 'v.mp4', '1,5', '1:02.5', 'Go?', 'No.'],
        ['3', '[]', '', '', '', 'Go?', 'No.'],
    ]
    first, second, third, fourth = read(write_csv(tmp_path / 't.csv', grid, delimiter=';'))
    assert (len(first.footage.images), first.references) == (2, ['Yes.', 'Sure.'])
    assert second.footage.images == (f'{tmp_path}/f/a.jpg', f'{tmp_path}/f/b.jpg')
    assert (third.footage.start, third.footage.end, fourth.footage.files) == (1.5, 62.5, ())


@pytest.mark.parametrize('column', ['images', 'video', 'file'])
def test_a_text_only_row_says_so_beside_rows_with_frames(tmp_path, column):
    for cells, counts in ((['v.mp4', '[]'], [1, 0]), (['', ''], [0, 0])):
        grid = [[column, 'question', 'answer'], *([cell, 'Go?', 'No.'] for cell in cells)]
        assert [len(r.footage.files) for r in read(write_csv(tmp_path / 't.csv', grid))] == counts


def test_a_workbooks_numbers_are_read_as_shown_and_its_dates_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(['question', 'answer'])
    for value, style in [
        (7, '000'),
        (0.5, '0%'),
        (2.5, '0.00'),
        (3.4, '0'),
        (True, 'General'),
    ]:
        book.active.append(['Go?', value])
        book.active.cell(book.active.max_row, 2).number_format = style
    book.save(tmp_path / 't.xlsx')
    answers = [record.references[0] for record in read(tmp_path / 't.xlsx')]
    assert answers == ['007', '50%', '2.50', '3.4', 'TRUE']
    for value, message in [(datetime.date(2024, 1, 2), 'date'), ('=1+1', 'formula with no result')]:
        book.active['A7'], book.active['B7'] = 'Which lanes?', value
        book.save(tmp_path / 't.xlsx')
        with pytest.raises(UserError, match=f'row 7: "answer" must be text.*{message}'):
            read(tmp_path / 't.xlsx')


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = write_book(tmp_path / 't.xlsx', train=[HEADER, *ROWS], test=[HEADER, ROWS[0]])
    with pytest.raises(UserError, match='sheet to read: train, test'):
        read(path)
    assert len(read(path, split='test')) == 1


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('question,answer\n"a\nb",c\nGo?,Yes, slowly\n', 'line 4: 3 cells under 2 columns'),
        ('question,answer,notes\nGo?,Yes, slowly,\n', 'line 2: 4 cells under 3 columns'),
        ('question,answer,\nGo?,Yes, slowly\n', "line 2: 'slowly' is in no named column"),
        ('question,answer\nGo?,"Yes\nStop?,No\n', 'line 2: unexpected end of data'),
        ('question,answer,Answer\nGo?,a,b\n', 'line 1: the column "answer" is there twice'),
        ('question\tanswer\nGo?\t"Slow\nWidth?\t12"\n', 'line 2: a cell runs on to line 3'),
        ('video,Start (s),question,answer\nv.mp4,3,Go?,No\n', r'line 2: "Start \(s\)" is not read'),
        ('images,question,answer\na.jpg,Go?,No\n,Why?,Red\n', 'line 3: it names no image'),
        ('video,question,answer\n,Why?,Red\nv.mp4,Go?,No\n', 'line 2: it names no image'),
        ('file,question,answer\nv.mp4,Go?,No\n,Why?,Red\n', 'line 3: it names no image'),
        ('images,prompt,response\na.jpg,Go?,Yes\n', 'no column question'),
        ('video,start,question,answer\nv.mp4,"1,234",Go?,No\n', 'line 2: "start" must be seconds'),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, message):
    (tmp_path / 't.csv').write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / 't.csv')


@pytest.mark.parametrize('name', ['t.xlsx', 't.parquet', 't.json', 't.xls'])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text('[{"question": "Go?", "answer": "No."}, {"ques')
    with pytest.raises(UserError, match=name):
        read(tmp_path / name)

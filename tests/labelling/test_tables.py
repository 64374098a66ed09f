"""What `hopmm label` reads and writes, and training from that."""

import csv
import re
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm import UserError
from hopmm.apis import runs
from hopmm.apis.label import label
from hopmm.evaluation.files import score_files
from hopmm.labelling.inputs import read_questions
from hopmm.readers import read_records
from hopmm.readers.choices import choices_in
from hopmm.readers.rows.writing import Table, escape, unescape, writer_for
from tests.helpers import read_rows, tiny_config, write_rows

YES_NO = ['Yes.', 'No.']
SUFFIXES = ['csv', 'xlsx', 'parquet', 'jsonl']


def run(model, footage, questions=(), out='l.jsonl', **options):
    return label(footage, questions, model=model, out=out, workers=0, **options)


@pytest.mark.parametrize('suffix', SUFFIXES)
def test_the_output_reads_back_as_a_table_and_as_predictions(model, fleet, suffix):
    Path('out').mkdir()
    (fleet / 'c.JPG').rename('out/=c, d.jpg')
    questions = [('=1+1, "Straße"\n?', ['-1', '007', '1-2']), ('Go?', ['@no', 'N/A; maybe'])]
    run(model, ['fleet', 'out'], questions, out := f'out/l.{suffix}')
    records = read_records(out, model_labels=True)
    assert [(r.question, list(choices_in(r.fields))) for r in records] == questions * 5
    assert all(r.references[0] in choices_in(r.fields) for r in records)
    assert records[4].footage[1:4] == ('out/../fleet/a.mp4', 8, 10)
    assert records[-1].footage.images == ('out/=c, d.jpg',)
    scores = score_files([out], out, model_labels=True)[0].metrics
    assert scores['accuracy'].value == 100 and scores['ece'].value > 0
    with pytest.raises(UserError, match=r'all 10 rows are model-labelled.*--model-labels'):
        read_records(out)
    assert run(model, out, out='again.csv').rows == 10
    if suffix == 'csv':
        with open(out, encoding='utf-8-sig', newline='') as file:
            assert not [
                cell for row in csv.reader(file) for cell in row if re.match('[=+@-]', cell)
            ]
    if suffix == 'xlsx':
        header, *rows = openpyxl.load_workbook(out).active.rows
        assert [c.value for c in header[:6]] == [
            'file',
            'start',
            'end',
            'question',
            'answer',
            'confidence',
        ]
        assert {''.join(cell.data_type for cell in row[:6]) for row in rows} == {'snnssn'}


def test_corrected_in_a_spreadsheet_it_trains(model, fleet, tmp_path):
    run(model, 'fleet', 'Go?', 'l.xlsx', choices=YES_NO)
    book = openpyxl.load_workbook('l.xlsx')
    assert [book.active[cell].value for cell in ('G1', 'G2')] == ['checked', None]
    other = 'no' if book.active['E2'].value == 'Yes.' else 'yes'
    book.active['E2'], book.active['P1'], book.active['P2'] = other, 'Remark', 'a bus'
    book.active['G5'], said = True, book.active['E5'].value
    book.active.delete_rows(3)
    book.save('corrected.xlsx')
    assert [r.references for r in read_records('corrected.xlsx')] == [[other], [said]]
    cfg = tiny_config(tmp_path / 'corrected.xlsx', tmp_path / 'run', {'val_cfg': None})
    assert run(runs.train(cfg), 'fleet', 'Go?', 'better.csv', choices=YES_NO).rows == 5

    book.active['O2'] = 3
    book.save('corrected.xlsx')
    with pytest.raises(UserError, match='row 2: format version 3'):
        read_records('corrected.xlsx')


def test_labels_survive_a_decimal_comma_and_the_loss_of_columns(fleet):
    header, row = 'file;start;end;question;answer', "fleet/a.mp4;8;{};'=Go?;'1-2"
    Path('a.csv').write_text(f'{header};labelled_by;format_version\n{row.format("9,043")};m;1')
    Path('b.csv').write_text(f'{header}\n{row.format("9.043")}')
    for (record,) in map(read_records, ['a.csv', 'b.csv']):
        assert (record.footage.end, record.question, record.references) == (9.043, '=Go?', ['1-2'])
        assert record.drive == 'fleet/a.mp4'
    Path('c.csv').write_text('id,file,timestamp,question,answer\n1,x.mp4,3,Go?,No.')
    assert score_files(['c.csv'], 'c.csv')[0].records[0].fields['file'] == 'x.mp4'


def test_a_list_of_files_is_cut_and_a_row_without_one_is_bad(model, fleet):
    (fleet / 'a.lrv').write_bytes((fleet / 'a.mp4').read_bytes())
    (fleet / 't.csv').write_text('file,video_end,van\na.lrv,6,1\n,,2\n')
    (problem,) = run(model, 'fleet/t.csv', 'Go?', choices=YES_NO).problems
    assert str(problem) == 'fleet/t.csv, line 3: it names no video or image'
    assert [record.footage[2:4] for record in read_records('l.jsonl', model_labels=True)] == [
        (0, 4),
        (4, 6),
    ]


def test_a_table_of_footage_keeps_its_columns(model, fleet, asked):
    lines = ['Video;start;end;Weather;confidence', 'a.mp4;;;rain;high', 'a.mp4;1;2,5;=sun;']
    (fleet / 't.csv').write_text('\n'.join([*lines, 'gone.mp4;;;;', 'a.mp4;20;30;;']))
    summary = run(model, 'fleet/t.csv', 'Go?', choices=YES_NO)
    assert [problem.origin[-6:] for problem in summary.problems] == ['line 4', 'line 5']
    keys = 'video', 'start', 'end', 'Weather', 'source_confidence'
    assert [[row[key] for key in keys] for row in read_rows('l.jsonl')] == [
        *(['fleet/a.mp4', start, min(start + 4, 10), 'rain', 'high'] for start in (0, 4, 8)),
        ['fleet/a.mp4', 1, 2.5, '=sun', ''],
    ]
    assert (
        len(read_records('l.jsonl', model_labels=True)) == 4
        and asked[0].fields['Weather'] == '=sun'
    )

    (fleet / 't.csv').write_text('\n'.join([lines[0], 'a.mp4;3;4;;', 'a.mp4;1;2,5;fog;']))
    assert run(model, 'fleet/t.csv', 'Go?', choices=YES_NO)[1:3] == (2, 1)
    assert [row['Weather'] for row in read_rows('l.jsonl')] == ['', 'fog']


@pytest.mark.parametrize('suffix', SUFFIXES)
def test_a_table_of_questions_keeps_its_ids_and_answers(model, fleet, suffix):
    rows = [
        dict(id='x', images=['c.JPG'] * 2, times=[0, 1], question='Go?', answer='No.', lane=1),
        dict(
            id='y', video='a.mp4', question='Go?', choices=['A', 'B'], answer=['A', 'B'], lane='2'
        ),
        dict(id='z', images=[], question='Red?', answer='Stop.', history=[['Hi?', 'Hi.']]),
    ]
    table = write_rows(fleet / 't.jsonl', rows)
    run(model, table, out=f'l.{suffix}', choices=YES_NO, report='l.html')
    x, y, z = read_records(f'l.{suffix}', model_labels=True)
    assert [x.id, y.id, z.id] == ['x', 'y', 'z'] and z.history == [('Hi?', 'Hi.')]
    assert x.footage.times == (0, 1) and y.footage[1:4] == ('./fleet/a.mp4', 0, 10)
    assert x.fields['source_answer'] == 'No.' and y.references[0] in 'AB'
    with pytest.raises(UserError, match='line 1 has its own question'):
        run(model, table, 'Why?', 'other.csv')


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('q.txt', 'Is it wet, or dry?\r\n\r\n"Go"?\r\n'),
        ('q.txt', 'Question\tChoices\nIs it wet, or dry?\t\n"""Go""?"\t\n'),
        ('q.csv', 'Our questions\nquestion\n"Is it wet, or dry?"\n"""Go""?"\n'),
        ('q.json', '[{"question": "Is it wet, or dry?"}, {"question": "\\"Go\\"?"}]'),
    ],
)
def test_files_of_questions(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding='utf-8-sig')
    assert read_questions(tmp_path / name) == [('Is it wet, or dry?', ()), ('"Go"?', ())]


def test_choices_in_a_file_of_questions(tmp_path):
    path = tmp_path / 'q.csv'
    path.write_text('question,choices\nGo?,Yes.; No.\nHow many?,"[0, 1]"\nWhy?,\n')
    assert [each.choices for each in read_questions(path)] == [('Yes.', 'No.'), ('0', '1'), ()]
    path.write_text('question,choices\nGo?,"Yes, No"\n')
    with pytest.raises(UserError, match=r'q\.csv, line 2: "choices" has only'):
        read_questions(path)


@given(st.text("'=+-@ \t1.e0/a(?", max_size=6), st.booleans())
def test_escaping_is_undone_and_leaves_no_formula(text, keeps_spelling):
    escaped = escape(text, keeps_spelling)
    assert unescape(escaped) == text
    assert not re.match(r'\s*[=+@-]', escaped) or float(escaped) <= 0


VALUES = ['.5', '(1)', 'Jan 5', '5. Mai 2024', '$5', '3 PM', '1 1/2', '007', 'true']
PROSE = ['12', 'There are 2 cars.', 'Is it 5?', "'90s", "'=", 'a\tb\nc', 'می\u200cرود']


@pytest.mark.parametrize('suffix', SUFFIXES)
def test_any_answer_reads_back_and_a_csv_shields_what_looks_like_a_value(tmp_path, suffix):
    path, columns = tmp_path / f'l.{suffix}', ['file', 'question', 'answer']
    rows = [dict(file='a.jpg', question='Go?', answer=text) for text in VALUES + PROSE]
    writer_for(path)(path, Table(columns, lambda: rows, text_columns=['answer']))
    assert [r.references[0] for r in read_records(path, needs_files=False)] == VALUES + PROSE
    if suffix == 'csv':
        with path.open(encoding='utf-8-sig', newline='') as file:
            cells = [row['answer'] for row in csv.DictReader(file)]
        assert cells[: len(VALUES) + 3] == [f"'{text}" for text in VALUES] + PROSE[:3]


def test_labels_of_format_1_read_as_they_did(tmp_path):
    rows = [f'a.jpg,Go?,{answer},Yes.; No.,m,1' for answer in ("'90s", "'1-2", 'Wait.')]
    header = 'file,question,answer,choices,labelled_by,format_version'
    (tmp_path / 'l.csv').write_text('\n'.join([header, *rows]))
    records = read_records(tmp_path / 'l.csv', needs_files=False)
    assert [record.references[0] for record in records] == ["'90s", '1-2', 'Wait.']


def test_what_excel_cannot_hold_is_refused_or_escaped(tmp_path):
    path = tmp_path / 'a.xlsx'
    with pytest.raises(UserError, match="in row 2 is past Excel's limit"):
        writer_for(path)(path, Table(['a'], lambda: [{'a': 'x' * 40_000}]))
    writer_for(path)(path, Table(['a', 'b'], lambda: [{'a': 'x\x01', 'b': 2**60 + 1}]))
    assert list(openpyxl.load_workbook(path).active.values)[1] == ('x_x0001_', str(2**60 + 1))

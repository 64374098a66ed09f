"""Which rows of `hopmm label` count as references."""

import json

import pytest

from hopmm import UserError
from hopmm.readers import RecordFile, read_records
from hopmm.readers.rows.writing import Table, writer_for
from hopmm.readers.table import write_table
from tests.helpers import error_of, output_of, write_rows

SUFFIXES = ['csv', 'xlsx', 'parquet', 'jsonl']
SHARES = {'choices': ['Yes.', 'No.'], 'p_Yes.': 0.25, 'p_No.': 0.75}


def row(name, answer, said='No.', version=2, **more):
    cells = dict(file=f'{name}.mp4', start=0, end=4, question='Go?', answer=answer, confidence=0.75)
    cells |= dict(checked='', model_answer=said) if version == 2 else {}
    by = 'model-labelled by m (0123456789ab)'
    return cells | dict(id=name, labelled_by=by, format_version=version) | more


def save(path, rows):
    columns = list(dict.fromkeys(name for each in rows for name in each))
    writer_for(path)(path, Table(columns, lambda: rows, ('answer', 'model_answer')))
    return path


def ids_in(path, **options):
    return [record.id for record in read_records(path, needs_files=False, **options)]


@pytest.mark.parametrize('suffix', SUFFIXES)
def test_only_edited_and_ticked_rows_are_read(tmp_path, suffix, capsys):
    own = ['=1+1', "'=x", '007', '1-2', "['car', 'bus']", 'A bus.\nIt stops.', 'true']
    untouched = [row(f'u{number}', text, text) for number, text in enumerate(own)]
    untouched += [row('same', 'No.', **SHARES), row('respelt', 'no ', **SHARES)]
    untouched += [row('number', '7', '007'), row('silent', '', '(empty)')]
    untouched += [row('old', 'No.', version=1, **SHARES), row('old free', 'A bus.', version=1)]
    untouched += [row('old tie', 'No.', version=1, **SHARES | {'p_Yes.': 0.5, 'p_No.': 0.5})]
    checked = [
        row('choice', 'Yes.', checked='FALSE', **SHARES),
        row('free', 'A van.', 'A bus.'),
        row('sign', '-1', '1'),
        row('filled', 'A van.', '(empty)'),
        row('ticked', 'No.', checked='x'),
        row('old choice', 'Yes.', version=1, **SHARES),
        row('old other', 'Wait.', version=1, **SHARES),
        row('old json', 'b', version=1, probabilities='{"a": 0.9, "b": 0.1}'),
        row('old ticked', 'A bus.', version=1, checked='x'),
        dict(id='added', file='a.mp4', question='Why?', answer='Rain.'),
    ]
    path = save(tmp_path / f'l.{suffix}', sorted(untouched + checked, key=lambda r: r['answer']))
    expected = {each['id'] for each in checked}
    file = RecordFile(path)
    assert {record.id for record in file.records(needs_files=False)} == expected
    assert file.unchecked_ids == {each['id'] for each in untouched}
    report = json.loads(output_of(capsys, 'data', 'check', path, '--quick', '--json', status=1))
    assert any(note.startswith('14 model-labelled rows left out') for note in report['notes'])

    output_of(capsys, 'data', 'split', path, tmp_path / 'parts', '--shares', 1, 0, 1)
    assert {name for part in (tmp_path / 'parts').iterdir() for name in ids_in(part)} == expected
    everything = read_records(path, needs_files=False, needs_answers=False, model_labels=True)
    assert write_table(tmp_path / 'all.jsonl', everything) == 24
    assert set(ids_in(tmp_path / 'all.jsonl')) == expected


@pytest.mark.parametrize('gone', ['labelled_by', 'model_answer', 'model_answer choices'])
def test_edits_show_after_columns_are_deleted(tmp_path, gone):
    rows = [row('a', 'No.', **SHARES), row('b', 'Yes.', **SHARES)]
    rows = [{k: v for k, v in each.items() if k not in gone.split()} for each in rows]
    assert ids_in(save(tmp_path / 'l.csv', rows)) == ['b']


def test_a_first_version_free_answer_needs_a_tick_whatever_became_of_labelled_by(tmp_path):
    old = dict(version=1, finish_reason='stop', labelled_by='qwen', end='4.0E+00')
    rows = [row('a', 'A bus.', **old), row('b', 'A bus.', checked='x', **old)]
    (record,) = read_records(save(tmp_path / 'l.csv', rows), needs_files=False)
    assert (record.id, record.footage.end) == ('b', 4)


def test_ticks_as_people_type_them(tmp_path, capsys):
    ticks = ['x', ' X ', 'Yes', 'TRUE', True, 1, 1.0, '1,0', '✓', '✔\ufe0f', 'WAHR', 'ИСТИНА']
    blanks = ['', None, 'no', False, 0, 'FALSCH', 'FAUX', '☐']
    rows = [row(str(n), 'No.', checked=cell) for n, cell in enumerate(ticks + blanks)]
    assert ids_in(write_rows(tmp_path / 'l.jsonl', rows)) == list(map(str, range(len(ticks))))
    for unclear in ('?', 'maybe', 2, '❌'):
        write_rows(tmp_path / 'l.jsonl', [row('a', 'No.', checked=unclear)])
        with pytest.raises(UserError, match=r'line 1: "checked" is .*; write x'):
            ids_in(tmp_path / 'l.jsonl')
    write_rows(tmp_path / 'l.jsonl', rows[len(ticks) :])
    assert 'all 8 rows are model-labelled' in error_of(
        capsys, 'data', 'check', tmp_path / 'l.jsonl'
    )


def test_a_persons_own_table_keeps_every_row(tmp_path):
    own = dict(id='a', images=[], question='Go?', answer='No.')
    for more in [{'checked': '?'}, {'model_answer': 'No.', 'confidence': 1}, {'labelled_by': 'Al'}]:
        assert ids_in(write_rows(tmp_path / 't.jsonl', [own | more])) == ['a']

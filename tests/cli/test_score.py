import json
import re
import sys

import pytest

from hopmm.evaluation.predictions import place_of
from hopmm.readers import read_records
from hopmm.readers.digests import first_row_digest
from tests.helpers import error_of, output_of, read_rows, run_program, write_rows
from tests.layouts import write_drivegpt4, write_lingoqa
from tests.pretrained import real_data


@pytest.fixture
def right(toy_table):
    return [{'id': row['id'], 'answer': row['answer']} for row in read_rows(toy_table)]


@pytest.fixture
def score(toy_table, tmp_path):
    return lambda rows: ['score', write_rows(tmp_path / 'p.jsonl', rows), '--references', toy_table]


def test_scores_overall_and_by_tag_without_importing_torch(right, score):
    right[0]['answer'] = ''
    program = 'import sys; from hopmm.cli import main; main(); sys.exit("torch" in sys.modules)'
    done = run_program(sys.executable, '-c', program, *score(right[::-1] * 2), '--json')
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    value, low, high = result['metrics']['accuracy'].values()
    assert result['samples'] == 12 and low < value == pytest.approx(1100 / 12) and high == 100
    assert result['tags']['light']['metrics']['accuracy']['value'] == 75


def test_ids_that_do_not_line_up_are_listed(right, score, capsys):
    rows = [*right[2:], {**right[2], 'answer': 'Other.'}, {'id': 'stray', 'answer': 'No.'}]
    message = error_of(capsys, *score(rows))
    assert '1 ids with conflicting answers: toy-0000-pedestrian' in message
    assert '1 ids that the references lack: stray' in message
    assert message.endswith('as wrong): toy-0000-car, toy-0000-light')
    assert '--shared-ids' in error_of(capsys, *score(right[1:]))
    result = json.loads(output_of(capsys, *score(right[3:]), '--allow-missing', '--json'))
    assert (result['samples'], result['metrics']['accuracy']['value']) == (12, 75)


@pytest.mark.parametrize(
    ('change', 'message'),
    [({'answer': [1]}, '"answer" must be text'), ({'format_version': 2}, 'format version 2')],
)
def test_a_bad_prediction_is_named(right, score, capsys, change, message):
    assert f'line 1: {message}' in error_of(capsys, *score([{**right[0], **change}, *right[1:]]))


def test_a_csv_may_have_an_index_but_no_unquoted_comma(right, toy_table, tmp_path, capsys):
    lines = [',id,answer', *(f'{n},{row["id"]},{row["answer"]}' for n, row in enumerate(right))]
    (tmp_path / 'p.csv').write_text('\n'.join(lines))
    command = ['score', tmp_path / 'p.csv', '--references', toy_table]
    assert re.search(r'All +12 +100\.00', output_of(capsys, *command))
    (tmp_path / 'p.csv').write_text('\n'.join(lines) + ', I think')
    assert 'line 13: 4 cells under 3 columns' in error_of(capsys, *command)


def test_compare_is_b_minus_a_on_the_same_clips(right, toy_table, tmp_path, capsys):
    wrong_cars = [{**row, 'answer': 'x'} if 'car' in row['id'] else row for row in right]
    a, b = write_rows(tmp_path / 'a.jsonl', right), write_rows(tmp_path / 'b.jsonl', wrong_cars)
    result = json.loads(output_of(capsys, 'compare', a, b, '--references', toy_table, '--json'))
    assert [result[key] for key in ('difference', 'low', 'high')] == pytest.approx([-100 / 3] * 3)
    assert '-33.33 [' in output_of(capsys, 'compare', a, b, '--references', toy_table)


def test_the_report_holds_its_frames_and_no_markup_of_the_users(right, score, tmp_path, capsys):
    right[0]['answer'] = '<script>alert("{{ 1 + 1 }}")</script>'
    output_of(capsys, *score(right), '--report', tmp_path / 'r.html')
    page = (tmp_path / 'r.html').read_text()
    assert '<script' not in page and '&lt;script&gt;alert(&#34;{{ 1 + 1 }}' in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ['data'] * 4
    assert page.count('<tr class="wrong"') == 1 and f'<b>{tmp_path / "p.jsonl"}</b>' in page
    assert 'one of the inputs' in error_of(capsys, *score(right), '--report', tmp_path / 'p.jsonl')


def test_drivelms_real_answers_line_up_with_its_rows(capsys):
    folder = real_data('drivelm')
    command = [
        'score',
        folder / 'output.json',
        '--references',
        folder / 'test_llama.json',
        '--json',
    ]
    assert json.loads(output_of(capsys, *command))['samples'] == 66


def test_cut_answers_are_counted_beside_the_scores(right, score, capsys):
    assert 'cut' not in output_of(capsys, *score(right), '--json')
    for row, reason in zip(right, ['length'] * 3 + ['stop'] * 7, strict=False):
        row['finish_reason'] = reason
    assert json.loads(output_of(capsys, *score(right * 2), '--json'))['cut_answers'] == 3
    note = '3 of 12 answers were cut at max_new_tokens, and 2 do not say how they ended'
    assert note in output_of(capsys, *score(right))


def test_shared_ids_are_the_official_scorers_inner_join(tmp_path, capsys):
    write_lingoqa(table := tmp_path / 'val.parquet')
    records = read_records(table)
    rows = [
        dict(question_id=r.fields['question_id'], segment_id=r.clip, answer=r.references[0])
        for r in records
    ]
    stray = {**rows[0], 'segment_id': 'f' * 32}
    a = write_rows(tmp_path / 'a.jsonl', [*rows[:3], {**rows[3], 'answer': 'x'}, stray])
    b = write_rows(tmp_path / 'b.jsonl', rows[2:])
    options = ['--references', table, '--metrics', 'accuracy', '--shared-ids']
    result = json.loads(output_of(capsys, 'score', a, *options, '--json'))
    assert (result['shared_ids'], result['metrics']['accuracy']['value']) == (4, 75)
    printed = output_of(capsys, 'score', a, *options)
    assert "only the 4 shared ids are scored, of the references' 6" in printed
    assert '1 answers to other ids are not scored' in printed
    result = json.loads(output_of(capsys, 'compare', a, b, *options, '--json'))
    assert (result['samples'], result['a'], result['b']) == (2, 50, 100)
    assert 'give one' in error_of(capsys, 'score', a, *options, '--allow-missing')
    assert 'shares no id' in error_of(capsys, 'score', write_rows(a, [stray]), *options)


def test_shared_ids_never_score_half_of_a_bddx_pair(tmp_path, capsys):
    table = write_drivegpt4(tmp_path)
    rows = [dict(id=r.id, answer=r.references[0]) for r in read_records(table)]
    options = ['--references', table, '--metrics', 'accuracy', '--shared-ids', '--json']

    def samples(rows):
        file = write_rows(tmp_path / 'p.jsonl', rows)
        return json.loads(output_of(capsys, 'score', file, *options))['samples']

    assert samples(rows[1:]) == samples([rows[0], *rows[2:]]) == samples(rows) - 1


@pytest.mark.parametrize('evidence', ['question', 'file', 'version 1'])
def test_predictions_are_refused_once_a_table_without_ids_is_sorted(evidence, tmp_path, capsys):
    rows = [
        dict(video=f'{n // 4}/front.mp4', start=n % 2, end=9, answer=str(n), question='Why?')
        for n in range(0, 12, 2 if evidence == 'question' else 1)
        if n % 4 < 2
    ]
    for row in rows if evidence == 'question' else ():
        row['question'] = f'Why {row["answer"]}?'
    table = write_rows(tmp_path / 'test.jsonl', rows)
    more = {'question': lambda _: {}, 'file': place_of}.get(
        evidence, lambda record: {'input': first_row_digest(record)}
    )
    perfect = [
        dict(id=r.id, question=r.question, answer=r.references[0], **more(r))
        for r in read_records(table, needs_files=False)
    ]
    command = ['score', write_rows(tmp_path / 'p.jsonl', perfect), '--references', table]
    assert re.search(r'All +\d+ +100\.00', output_of(capsys, *command))
    for order in ([1, 0], [2, 1, 0]):  # other windows of a video, and another video of that name
        write_rows(table, [*(rows[n] for n in order), *rows[len(order) :]])
        assert '2 answers are to another question or clip' in error_of(capsys, *command)
    kept = ['id', 'answer'] + ['question'] * (evidence != 'question')
    write_rows(command[1], [{key: row[key] for key in kept} for row in perfect])
    assert 'nothing else shows which row an answer is for' in error_of(capsys, *command)

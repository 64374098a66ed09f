import json
import re
import sys

import mmengine
import numpy as np
import pytest

from hopmm import UserError
from hopmm.apis import runs
from hopmm.evaluation import Measure, Scorer
from hopmm.evaluation.tables import summary
from hopmm.registry import QA_METRICS
from tests.helpers import (
    ROOT,
    error_of,
    output_of,
    read_rows,
    record,
    run_program,
    tiny_config,
    write_rows,
)

RECORDS = [record(n, str(n), tag='odd' if n % 2 else 'even') for n in range(12)]
ANSWERS = [str(n + (n < 3)) for n in range(12)]


@pytest.fixture
def register(monkeypatch):
    return lambda function, name='mine': monkeypatch.setitem(QA_METRICS.module_dict, name, function)


def test_booleans_get_the_intervals_of_accuracy(register):
    register(lambda answers, records: np.array(answers) == [r.references[0] for r in records])
    card = Scorer(RECORDS, ['mine', 'accuracy'])(ANSWERS)
    assert card.metrics['mine'] == card.metrics['accuracy'] and card.metrics['mine'].value == 75
    assert card.by_tag['even']['mine'] == card.by_tag['even']['accuracy']


def test_none_leaves_a_row_out_and_a_measure_keeps_its_units(register):
    register(lambda answers, records: [0.25 if r.tag == 'odd' else None for r in records])
    register(lambda answers, _: Measure.mean(list(map(float, answers)), scale=1), 'metres')
    card = Scorer(RECORDS, ['mine', 'metres'])(ANSWERS)
    assert [each.value for each in card.metrics.values()] == [25, 69 / 12]
    assert card.by_tag['even']['mine'].defined_value is None
    assert card.as_dict()['metrics']['mine']['left_out'] == 6
    assert re.search(r'All +12 +25.00 .* \(6 left out\)', summary(card))


@pytest.mark.parametrize(
    'wrap',
    [list, Measure.share, lambda values: Measure.combined(np.sqrt, Measure.mean(values))],
)
def test_models_are_not_compared_over_different_rows(register, wrap, tmp_path, capsys):
    register(lambda answers, _: wrap([{'a': True, 'b': False}.get(text) for text in answers]))
    truths = [dict(id=n, question='Go?', answer='a') for n in range(9)]
    files = [
        write_rows(tmp_path / f'{name}.jsonl', [dict(id=n, answer=a) for n, a in enumerate(name)])
        for name in ('aaaaaabbb', 'accccccc_', 'bccccccc_')
    ]
    options = ['--references', write_rows(tmp_path / 'truth.jsonl', truths), '--metrics', 'mine']
    assert 'different rows of the two models, 0 and 8 of 9' in error_of(
        capsys, 'compare', *files[:2], *options
    )
    assert output_of(capsys, 'compare', *files[1:], *options).count('(8 left out)') == 2
    result = json.loads(output_of(capsys, 'compare', *files[1:], *options, '--json'))
    assert (result['difference'], result['left_out']) == (-100, 8)


def test_a_metric_may_return_several_named_values(register):
    register(lambda *_: dict(mine=[True] * 12, metres=Measure.mean([2, None] * 6, scale=1)))
    card = Scorer(RECORDS, ['mine'])(ANSWERS)
    assert {name: each.value for name, each in card.metrics.items()} == dict(
        mine=100, mine_metres=2
    )
    assert card.left_out() == {'mine_metres': 6}


def test_measures_combine_by_a_formula(register):
    errors = Measure.mean([1, 7, None] * 4, scale=1)
    register(lambda *_: Measure.combined(np.sqrt, errors, scale=1), 'root')
    register(lambda *_: Measure.combined(np.divide, errors, Measure.mean([0] * 12)), 'infinite')
    card = Scorer(RECORDS, ['root', 'infinite'])(ANSWERS)
    assert [each.defined_value for each in card.metrics.values()] == [2, None]


@pytest.mark.parametrize(
    ('result', 'message'),
    [
        (0.5, 'must return a list, a Measure or a dict of them, not 0.5'),
        ([1] * 11, 'gave 11 values for 12 answers'),
        (Measure.mean([1] * 13), 'gave 13 values for 12 answers'),
        (Measure.mean([1, np.inf] * 6), 'row 1: the metric mine gave no finite number'),
        ([75] * 12, 'row 0: the metric mine gave 75'),
        ([1] * 11 + [float('nan')], 'row 11: the metric mine gave nan'),
        (['1'] * 12, "row 0: the metric mine gave '1'"),
    ],
)
def test_a_bad_result_is_refused(register, result, message):
    register(lambda answers, records: result)
    with pytest.raises(UserError, match=message):
        Scorer(RECORDS, ['mine'])(ANSWERS)


def test_an_unknown_or_a_taken_name_is_refused(register):
    register(lambda answers, records: [], 'accuracy')
    with pytest.raises(UserError, match=r"unknown metric 'mine'.*--custom-imports"):
        Scorer(RECORDS, ['mine'])
    with pytest.raises(UserError, match="'accuracy', which is hopmm's"):
        Scorer(RECORDS)


def test_a_config_names_one(register, toy_table, tmp_path):
    register(lambda answers, records: [{'light': True, 'car': False}.get(r.tag) for r in records])
    cfg = tiny_config(toy_table, tmp_path, {'test_evaluator.metrics': ['mine']})
    scores = runs.test(cfg, pretrained=True)
    assert (scores['mine'], scores['mine/light'], scores['mine_left_out']) == (50, 100, 4)


@pytest.mark.parametrize('is_installed', [False, True])
def test_the_docs_metric_is_compared_without_torch(is_installed, toy_table, tmp_path):
    source = re.search(r'# my_metrics.py\n(.*?)```', (ROOT / 'docs/plugins.md').read_text(), re.S)
    (tmp_path / 'my_metrics.py').write_text(source[1])
    if is_installed:
        (package := tmp_path / 'mine-1.dist-info').mkdir()
        (package / 'METADATA').write_text('Name: mine\nVersion: 1\n')
        (package / 'entry_points.txt').write_text('[hopmm.plugins]\nmine = my_metrics\n')
    rows = read_rows(toy_table)
    write_rows(tmp_path / 'a.jsonl', [dict(id=row['id'], answer='') for row in rows])
    wordy = [dict(id=row['id'], answer=f'I think: {row["answer"]}') for row in rows]
    write_rows(tmp_path / 'b.jsonl', wordy)
    program = 'import sys; from hopmm.cli import main; sys.exit(main() + ("torch" in sys.modules))'
    if mmengine.__version__ == '0.10.6':  # whose registry imports torch
        program = program.replace('torch', 'transformers')
    command = ['compare', 'a.jsonl', 'b.jsonl', '--references', toy_table, '--json']
    command += ['--metrics', 'last_word,Accuracy']
    command += [] if is_installed else ['--custom-imports', 'my_metrics']
    done = run_program(sys.executable, '-c', program, *command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    metrics = json.loads(done.stdout)['metrics']
    assert (metrics['last_word']['difference'], metrics['accuracy']['difference']) == (100, 0)

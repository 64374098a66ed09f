import json
import re
import sys

import mmengine
import numpy as np
import pytest

from hopmm import UserError
from hopmm.apis import runs
from hopmm.evaluation import Measure, Scorer
from hopmm.registry import QA_METRICS
from tests.helpers import ROOT, read_rows, record, run_program, tiny_config, write_rows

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
    assert 'mine leaves out 6 of 12 rows' in card.notes


def test_measures_combine_by_a_formula(register):
    errors = Measure.mean([1, 7, None] * 4, scale=1)
    register(lambda *_: Measure.combined(np.sqrt, errors, scale=1), 'root')
    register(lambda *_: Measure.combined(np.divide, errors, Measure.mean([0] * 12)), 'infinite')
    card = Scorer(RECORDS, ['root', 'infinite'])(ANSWERS)
    assert [each.defined_value for each in card.metrics.values()] == [2, None]


@pytest.mark.parametrize(
    ('result', 'message'),
    [
        (0.5, 'must return a list or a Measure, not 0.5'),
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
    register(lambda answers, records: [r.tag == 'light' for r in records])
    scores = runs.test(tiny_config(toy_table, tmp_path, {'test_evaluator.metrics': ['mine']}))
    assert (scores['mine'], scores['mine/light']) == (pytest.approx(100 / 3), 100)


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
    wordy = [dict(id=row['id'], answer=f'{row["answer"][:-1]}, I think.') for row in rows]
    write_rows(tmp_path / 'b.jsonl', wordy)
    program = 'import sys; from hopmm.cli import main; sys.exit(main() + ("torch" in sys.modules))'
    if mmengine.__version__ == '0.10.6':  # whose registry imports torch
        program = program.replace('torch', 'transformers')
    command = ['compare', 'a.jsonl', 'b.jsonl', '--references', toy_table, '--json']
    command += ['--metrics', 'first_word,Accuracy']
    command += [] if is_installed else ['--custom-imports', 'my_metrics']
    done = run_program(sys.executable, '-c', program, *command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    metrics = json.loads(done.stdout)['metrics']
    assert (metrics['first_word']['difference'], metrics['accuracy']['difference']) == (100, 0)

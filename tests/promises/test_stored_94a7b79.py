"""What 94a7b79 stored must open today."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.helpers import output_of, read_rows
from tests.promises.releases import assert_holds, stored_by
from tests.promises.store_94a7b79 import answers_of

TEST = ['test', 'mine.py', 'run', '--tiny', '--log-prob', '--out']

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def stored(tmp_path_factory):
    return stored_by('94a7b79', tmp_path_factory)


@pytest.fixture(autouse=True)
def in_the_folder(stored, monkeypatch):
    monkeypatch.chdir(stored)


@pytest.mark.parametrize('model', ['run', 'export', 'int4'])
def test_a_stored_model_gives_the_same_answers(model):
    expected = json.loads(Path('expected.json').read_bytes())[model]
    assert any(expected) and answers_of(model) == expected


def test_a_stored_run_resumes_to_the_same_weights(capsys):
    shutil.copytree('run/iter_2', 'resumed/iter_2')
    Path('resumed/last_checkpoint').write_text(os.path.abspath('resumed/iter_2'))
    output_of(capsys, 'train', 'mine.py', '--tiny', '--work-dir', 'resumed', '--resume')
    assert_close(*(load_file(f'{run}/iter_4/model.safetensors') for run in ('resumed', 'run')))


def assert_answers_are_the_stored_ones(rows):
    expected = read_rows('answers.jsonl')
    assert [(r['id'], r['answer']) for r in rows] == [(r['id'], r['answer']) for r in expected]
    assert_close(
        *([row['log_prob'] for row in each] for each in (rows, expected)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize('suffix', ['.jsonl', '.json'])
def test_stored_predictions_are_scored_and_resumed(suffix, capsys):
    printed = output_of(capsys, 'score', f'answers{suffix}', '--references', 'test.jsonl', '--json')
    assert json.loads(printed)['samples'] == 6
    # The first is marked, to show that it is kept and not made again.
    first, *others = read_rows(f'answers{suffix}')[:3]
    out = Path(f'cut{suffix}')
    out.write_text(
        ''.join(json.dumps(row) + '\n' for row in (first | {'answer': 'Kept.'}, *others))
    )
    output_of(capsys, *TEST, out)
    kept, *rows = json.loads(out.read_bytes()) if suffix == '.json' else read_rows(out)
    assert kept['answer'] == 'Kept.'
    assert_answers_are_the_stored_ones([first, *rows])


def test_a_stored_cache_never_misleads(capsys):
    assert list(Path('cache').rglob('*.safetensors'))
    output_of(capsys, *TEST, 'cached.jsonl', '--cfg-options', 'feature_cache.folder=cache')
    assert_answers_are_the_stored_ones(read_rows('cached.jsonl'))


def study_results():
    return list(csv.DictReader(Path('study/results.csv').read_text().splitlines()))


def test_a_stored_study_keeps_its_runs_and_takes_another_seed(capsys):
    first = Path('study/mine/seed-0/predictions.jsonl')
    before, table = first.read_bytes(), study_results()
    command = ['study', 'study.py', '--tiny', '--work-dir', 'study']
    output_of(capsys, *command)
    assert_holds(study_results(), table)
    Path('study.py').write_text(Path('study.py').read_text().replace('[0]', '[0, 1]'))
    output_of(capsys, *command)
    assert first.read_bytes() == before
    assert len(read_rows('study/mine/seed-1/predictions.jsonl')) == 6

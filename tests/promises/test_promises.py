"""What a release offered and what it stored must work today. Its code comes from git."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm.config.loading import load_config
from tests import pretrained
from tests.helpers import ROOT, output_of, read_rows
from tests.promises.store_files import answers_of

RELEASE = '94a7b79'
HERE = Path(__file__).parent
TEST = ['test', 'mine.py', 'run', '--tiny', '--log-prob', '--out']

pytestmark = pytest.mark.slow


def run_with(code, script, cwd, given=''):
    environment = {**os.environ, 'PYTHONPATH': str(code)}
    command = [sys.executable, HERE / script]
    done = subprocess.run(
        command, input=given, cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope='module')
def release(tmp_path_factory):
    archive = subprocess.run(['git', 'archive', RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pretrained.absent(f'git has no commit {RELEASE}; run: git fetch --unshallow')
    folder = tmp_path_factory.mktemp('release')
    subprocess.run(['tar', '-x', '-C', folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope='module')
def stored_once(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp('stored')
    run_with(release, 'store_files.py', folder)
    return folder


@pytest.fixture
def stored(stored_once, monkeypatch):
    monkeypatch.chdir(stored_once)


def test_every_released_name_argument_and_flag_is_still_there(release, tmp_path):
    listed = run_with(release, 'list_names.py', tmp_path, '[]')
    then, now = json.loads(listed), json.loads(run_with(ROOT, 'list_names.py', tmp_path, listed))
    assert {'hopmm.models.hop.HoP.forward', 'hopmm train --resume', 'HINTS DETRWords'} < then.keys()
    assert sorted(then.keys() - now.keys()) == []

    def still_takes(before, after):
        by_position = [[name for name, can, _ in each if can] for each in (before, after)]
        required = [{name for name, _, must in each if must} for each in (before, after)]
        return (
            by_position[1][: len(by_position[0])] == by_position[0]
            and {name for name, *_ in before} <= {name for name, *_ in after}
            and required[1] <= required[0]
        )

    assert not [name for name in then if not still_takes(then[name], now[name])]


def test_every_released_config_loads_and_its_name_means_the_same(release):
    paths = sorted(release.glob('configs/[!_]*/**/*.py'))
    assert len(paths) > 70
    for path in paths:
        if 'xtuner' not in path.stem:
            assert load_config(path).to_dict() == load_config(path.stem).to_dict(), path.stem


@pytest.mark.usefixtures('stored')
@pytest.mark.parametrize('model', ['run', 'export', 'int4'])
def test_a_stored_model_gives_the_same_answers(model):
    expected = json.loads(Path('expected.json').read_bytes())[model]
    assert any(expected) and answers_of(model) == expected


@pytest.mark.usefixtures('stored')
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


@pytest.mark.usefixtures('stored')
@pytest.mark.parametrize('suffix', ['.jsonl', '.json'])
def test_stored_predictions_are_scored_and_resumed(suffix, capsys):
    printed = output_of(capsys, 'score', f'answers{suffix}', '--references', 'toy.jsonl', '--json')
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


@pytest.mark.usefixtures('stored')
def test_a_stored_cache_never_misleads(capsys):
    assert list(Path('cache').rglob('*.safetensors'))
    output_of(capsys, *TEST, 'cached.jsonl', '--cfg-options', 'feature_cache.folder=cache')
    assert_answers_are_the_stored_ones(read_rows('cached.jsonl'))


@pytest.mark.usefixtures('stored')
def test_a_stored_study_keeps_its_runs_and_takes_another_seed(capsys):
    first = Path('study/mine/seed-0/predictions.jsonl')
    before, table = first.read_bytes(), Path('study/results.csv').read_text()
    command = ['study', 'study.py', '--tiny', '--work-dir', 'study']
    output_of(capsys, *command)
    assert Path('study/results.csv').read_text() == table
    Path('study.py').write_text(Path('study.py').read_text().replace('[0]', '[0, 1]'))
    output_of(capsys, *command)
    assert first.read_bytes() == before
    assert len(read_rows('study/mine/seed-1/predictions.jsonl')) == 6

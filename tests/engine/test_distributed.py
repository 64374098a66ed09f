"""Real processes, through tools/dist_*.sh."""

import json

import pytest

from hopmm.apis import runs
from hopmm.engine import HoPRunner
from tests.helpers import logged, read_rows, run_program, tiny_config, wake_fusion, write_rows


@pytest.fixture(autouse=True)
def on_cpus(monkeypatch):
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')  # so that any number of processes fits


@pytest.fixture
def setup(toy_table, tmp_path):
    """7 rows, of which every second is text only, and a start whose fusion is live."""
    rows = read_rows(toy_table)[:7]
    for index, row in enumerate(rows):
        row['images'] = [str(toy_table.parent / row['images'][0])] * [1, 0, 2, 0][index % 4]
        row['answer'] += ' Really.' * (index % 3)
    options = {
        'train_dataloader': dict(batch_size=2, sampler=dict(shuffle=False)),
        'train_cfg': dict(max_epochs=2, global_batch_size=6),  # the second step has 1 sample
        'test_dataloader.batch_size': 2,
        'optim_wrapper.optimizer.lr': 1e-3,
    }
    cfg = tiny_config(write_rows(tmp_path / 't.jsonl', rows), tmp_path / 'one', options)
    runner = HoPRunner.from_cfg({**cfg.to_dict(), 'work_dir': str(tmp_path / 'start')})
    wake_fusion(runner.model)
    runner.save_checkpoint(tmp_path, 'awake', save_optimizer=False)
    cfg.load_from = str(tmp_path / 'awake')
    cfg.dump(str(tmp_path / 'config.py'))
    return cfg, tmp_path / 'config.py'


def test_two_processes_give_one_processs_losses_when_one_has_only_text(setup, tmp_path):
    cfg, path = setup
    runs.train(cfg)
    done = run_program('bash', 'tools/dist_train.sh', path, 2, '--work-dir', tmp_path / 'two')
    assert done.returncode == 0, done.stderr
    assert done.stdout == f'{tmp_path / "two" / "iter_4"}\n'
    for key in ('loss', 'grad_norm'):
        assert len(logged(tmp_path / 'one', key)) == 4
        assert logged(tmp_path / 'two', key) == pytest.approx(
            logged(tmp_path / 'one', key), rel=1e-3
        )


def test_three_processes_score_seven_rows_as_one_does(setup, tmp_path):
    cfg, path = setup
    runs.test(cfg, out=tmp_path / 'one.jsonl')
    rows, answers = read_rows(tmp_path / 't.jsonl'), read_rows(tmp_path / 'one.jsonl')
    for index in (0, 1, 5):  # the first two are those that the sampler repeats as padding
        rows[index]['answer'] = answers[index]['answer']
    write_rows(tmp_path / 't.jsonl', rows)
    scores = runs.test(cfg)
    assert scores['accuracy'] == pytest.approx(300 / 7)

    out = tmp_path / 'three.jsonl'
    done = run_program('bash', 'tools/dist_test.sh', path, cfg.load_from, 3, '--out', out)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == scores
    assert [(r['id'], r['answer']) for r in read_rows(out)] == [
        (r['id'], r['answer']) for r in answers
    ]


@pytest.mark.slow
def test_one_processs_bad_image_ends_all_without_a_traceback(setup, tmp_path):
    rows = read_rows(tmp_path / 't.jsonl')
    rows[1]['images'] = ['t.jsonl']  # in the second process's share
    write_rows(tmp_path / 't.jsonl', rows)
    done = run_program('bash', 'tools/dist_train.sh', setup[1], 2)
    assert done.returncode == 2
    assert 'line 2: cannot read the image' in done.stderr and 'Traceback' not in done.stderr

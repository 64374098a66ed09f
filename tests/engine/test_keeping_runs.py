"""The best checkpoint, what a resumed run refuses, the logs, and the dry run."""

import json
import os
import shutil
import signal

import pytest
from mmengine.hooks import Hook

from hopmm import UserError
from hopmm.apis import runs
from hopmm.config.loading import load_config
from hopmm.datasets import GlobalBatchSampler, QADataset
from hopmm.engine import HoPRunner
from hopmm.errors import Terminated
from hopmm.models.checkpoints.folder import Checkpoint
from tests.cli.test_commands import arguments
from tests.helpers import HOP, error_of, logged, output_of, read_rows, tiny_config, write_rows

HELD_OUT = {
    'train_dataloader.dataset.without_share': 0.25,
    'val_dataloader.dataset.share': 0.25,
    'default_hooks.checkpoint.save_best': 'accuracy',
}


def test_eight_gpus_train_with_the_papers_global_batch():
    cfg = load_config('hop_llava-1.5-7b_lingoqa')
    assert cfg.model_wrapper_cfg.type == 'FSDP2'
    sampler, shares = GlobalBatchSampler(range(1000), cfg.train_cfg.global_batch_size, 0), []
    for sampler.rank in range(8):
        sampler.world_size = 8
        shares.append(sampler.share(0))
    assert len({row for share in shares for row in share}) == 128
    assert {len(share) / cfg.train_dataloader.batch_size for share in shares} == {4}


class Scripted(Hook):
    """Gives each validation a score, and sends SIGTERM before a step or a validation batch."""

    priority = 'VERY_HIGH'

    def __init__(self, scores=None, stop_at=None):
        self.scores, self.stop_at = scores, stop_at

    def after_val_epoch(self, runner, metrics):
        metrics['accuracy'] = self.scores[runner.iter - 1]

    def before_val_iter(self, runner, **_):
        if runner.iter == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)


def test_the_best_is_kept_beside_the_last_across_a_stop_in_validation(toy_table, tmp_path):
    def train(**script):
        schedule = {'train_cfg': dict(max_iters=5, val_interval=1), 'resume': True}
        runner = HoPRunner.from_cfg(tiny_config(toy_table, tmp_path, HELD_OUT | schedule))
        runner.register_hook(Scripted([10, 30, 99, 20, 30], **script))
        runner.train()

    with pytest.raises(Terminated, match='after step 3'):
        train(stop_at=3)
    assert Checkpoint.open(tmp_path).meta['iter'] == 3
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    train()
    best = Checkpoint.open(tmp_path / 'best').meta
    assert (best['iter'], best['best']) == (3, {'accuracy': 99})
    assert Checkpoint.open(tmp_path).meta['iter'] == 5


@pytest.mark.parametrize(
    ('name', 'options', 'message'),
    [
        ('toy.jsonl', {'val_dataloader.dataset.share': 0.5}, 'line .*png is in the training data'),
        ('qa_test.jsonl', {}, 'qa_test.jsonl is a test file'),
        ('toy.jsonl', {'test_dataloader.dataset.share': 0.25}, 'have the same data set'),
    ],
)
def test_the_best_is_judged_on_held_out_clips_alone(toy_table, tmp_path, name, options, message):
    data = shutil.copytree(toy_table.parent, tmp_path / 'data')
    table = write_rows(data / name, read_rows(toy_table))
    with pytest.raises(UserError, match=f'save_best: .*{message}'):
        runs.train(tiny_config(table, tmp_path, HELD_OUT | options))


def test_resuming_refuses_another_model_or_other_data_and_follows_moved_data(toy_table, tmp_path):
    def resume(table, options=None):
        options = {'val_cfg': None, 'resume': True, **(options or {})}
        return runs.train(tiny_config(table, tmp_path / 'run', options))

    last = resume(toy_table)
    moved = shutil.copytree(toy_table.parent, tmp_path / 'moved') / toy_table.name
    assert resume(moved) == last
    for change, message in {
        'model.hints.semantic.top_k': r'top_k was 16 and is now 1',
        'optim_wrapper.optimizer.weight_decay': r'weight_decay was 0\.0 and is now 1',
    }.items():
        with pytest.raises(UserError, match=message):
            resume(moved, {change: 1})
    rows = read_rows(moved)
    rows[5]['answer'] = 'Maybe.'
    with pytest.raises(UserError, match=r'toy\.jsonl now has other answers'):
        resume(write_rows(moved, rows))

    # The first release recorded less, and its checkpoints still resume.
    meta = json.loads((last / 'meta.json').read_text())
    older = {
        k: v
        for k, v in meta.items()
        if k not in ('data', 'settings', 'global_batch_size', 'encoder')
    }
    (last / 'meta.json').write_text(json.dumps(older))
    assert resume(toy_table) == last


def test_processes_that_find_different_checkpoints_do_not_resume(toy_table, tmp_path, monkeypatch):
    monkeypatch.setattr('hopmm.engine.resuming.all_gather_object', lambda own: [4, own])
    with pytest.raises(UserError, match=r'steps \[4, None\]; put the work folder on a shared disk'):
        runs.train(tiny_config(toy_table, tmp_path, {'resume': True}))


def test_resuming_loads_none_of_the_batches_that_it_skips(toy_table, tmp_path, monkeypatch):
    options = {'val_cfg': None, 'default_hooks.checkpoint': dict(by_epoch=False, every_minutes=0)}
    runs.train(
        tiny_config(toy_table, tmp_path / 'a', options | {'default_hooks.checkpoint.interval': 9})
    )
    loaded, load = [], QADataset.prepare_data
    monkeypatch.setattr(
        QADataset, 'prepare_data', lambda self, i: loaded.append(i) or load(self, i)
    )
    start = {'resume': True, 'load_from': str(tmp_path / 'a' / 'iter_1')}
    runs.train(tiny_config(toy_table, tmp_path / 'b', options | start))
    assert len(loaded) == 12 - 8


def test_the_logs_reach_tensorboard(toy_table, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    backends = [dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')]
    runs.train(
        tiny_config(toy_table, tmp_path, {'val_cfg': None, 'visualizer.vis_backends': backends})
    )
    events = EventAccumulator(str(next(tmp_path.glob('*/vis_data')))).Reload()
    assert {'loss', 'lr', 'grad_norm', 'samples_per_s', 'memory'} <= set(events.Tags()['scalars'])
    assert [event.value for event in events.Scalars('loss')] == pytest.approx(logged(tmp_path))


def test_a_dry_run_checks_and_counts_and_writes_nothing(toy_table, tmp_path, capsys):
    more = ['model_wrapper_cfg.type=FSDP2', 'train_dataloader.batch_size=1']
    command = [
        'train',
        HOP,
        '--dry-run',
        '--processes',
        '3',
        *arguments(toy_table, tmp_path / 'w', *more),
    ]
    out = output_of(capsys, *command)
    assert (
        'Steps: 2 of 8 samples, from 12. Each of 3 process(es) makes 3 pass(es) of up to 1' in out
    )
    assert 'FSDP2' in out and not (tmp_path / 'w').exists()
    assert 'the LLM takes 50' in error_of(capsys, *command, 'model.llm.max_length=50')
    assert 'gone: not a hopmm checkpoint' in error_of(capsys, *command, 'load_from=gone')

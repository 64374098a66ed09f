import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from hopmm import UserError
from hopmm.apis import runs
from hopmm.engine import HoPRunner
from tests.helpers import logged, read_rows, tiny_config, wake_fusion, write_rows

FAST = {'optim_wrapper.optimizer.lr': 1e-3, 'val_cfg': None}
NO_VALIDATION = dict.fromkeys(('val_cfg', 'val_dataloader', 'val_evaluator'))


def make_runner(table, work_dir, options=None):
    return HoPRunner.from_cfg(tiny_config(table, work_dir, {**NO_VALIDATION, **(options or {})}))


@pytest.mark.parametrize('batch_size', [5, 2])
def test_the_loop_is_plain_training_on_the_global_batch(toy_table, tmp_path, batch_size):
    options = {
        'train_dataloader.batch_size': batch_size,
        'train_cfg': dict(max_epochs=2, global_batch_size=5),
        'optim_wrapper.optimizer.lr': 1e-3,
        'param_scheduler.warmup_ratio': 0.3,
    }
    runner = make_runner(toy_table, tmp_path, options)
    model = deepcopy(wake_fusion(runner.model))
    runner.train()

    groups = {1: [], 4: []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[4 if name.startswith(('fusion', 'hints')) else 1].append(parameter)
    optimizer = torch.optim.AdamW(
        [dict(params=p, mult=m) for m, p in groups.items()], weight_decay=0
    )
    rates = [0.5, 1, *((1 + math.cos(math.pi * step / 4)) / 2 for step in range(4))]
    losses, dataset = [], runner.train_dataloader.dataset
    for step, rate in enumerate(rates):  # 12 samples are batches of 5, 5 and 2
        loss = model([dataset[i] for i in runner.train_loop.sampler.global_batch(step)], 'loss')
        loss['loss'].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group['lr'] = 1e-3 * rate * group['mult']
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss['loss'].item())
    assert logged(tmp_path) == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
def test_frozen_parts_never_move_and_all_else_does(toy_table, tmp_path, precision):
    options = {
        'precision': precision,
        'train_cfg.max_iters': 3,
        'optim_wrapper.optimizer.weight_decay': 0.1,
        'optim_wrapper.paramwise_cfg': None,
    }
    runner = make_runner(toy_table, tmp_path, options)
    before = deepcopy(runner.model.state_dict())
    runner.train()
    for name, tensor in runner.model.state_dict().items():
        is_frozen = name.startswith('encoder.') or '.teacher.' in name
        assert torch.equal(tensor, before[name]) == is_frozen, name
        assert tensor.dtype == before[name].dtype
    optimized = {id(p) for group in runner.optim_wrapper.param_groups for p in group['params']}
    assert not optimized & {id(p) for p in runner.model.parameters() if not p.requires_grad}


@pytest.mark.parametrize('step', [2, 3, 4])
def test_a_resumed_run_equals_an_unbroken_one(toy_table, tmp_path, step):
    def config(name):
        checkpoints = dict(by_epoch=False, interval=1, max_keep_ckpts=-1)
        schedule = dict(max_epochs=2, global_batch_size=5)
        options = {**FAST, 'train_cfg': schedule, 'default_hooks.checkpoint': checkpoints}
        cfg = tiny_config(toy_table, tmp_path / name, options)
        cfg.model.llm.architecture.attention_dropout = 0.2
        cfg.randomness.deterministic = torch.cuda.is_available()
        return cfg

    unbroken = load_file(runs.train(config('unbroken')) / 'model.safetensors')
    cfg = config('resumed')
    cfg.merge_from_dict(dict(resume=True, load_from=str(tmp_path / 'unbroken' / f'iter_{step}')))
    resumed = load_file(runs.train(cfg) / 'model.safetensors')
    assert logged(tmp_path / 'resumed') == logged(tmp_path / 'unbroken')[step:]
    for name, tensor in unbroken.items():
        assert torch.equal(resumed[name], tensor), name

    with pytest.raises(UserError, match='holds an earlier run'):  # another than the one resumed
        runs.train(cfg)


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        ({'randomness.seed': 1}, 'seed 0, and now it is 1'),
        ({'train_cfg.max_epochs': 3}, 'max_iters 2, and now it is 6'),
        ({'optim_wrapper.optimizer.lr': 1}, 'trained with lr'),
    ],
)
def test_resuming_never_ignores_a_changed_setting(toy_table, tmp_path, change, message):
    runs.train(tiny_config(toy_table, tmp_path, FAST))
    with pytest.raises(UserError, match=message):
        runs.train(tiny_config(toy_table, tmp_path, {**FAST, **change, 'resume': True}))


@pytest.mark.parametrize(
    ('schedule', 'validated', 'kept'),
    [
        (dict(max_epochs=3, val_interval=2), [4, 6], ['iter_4', 'iter_6']),
        (dict(max_iters=5, val_interval=3), [3, 5], ['iter_4', 'iter_5']),
    ],
)
def test_validation_and_checkpoints_come_when_due(toy_table, tmp_path, schedule, validated, kept):
    cfg = tiny_config(toy_table, tmp_path, {'train_cfg': schedule})
    last = runs.train(cfg)
    rows = read_rows(next(tmp_path.glob('*/vis_data/scalars.json')))
    assert [row['step'] for row in rows if 'accuracy/car' in row] == validated
    assert sorted(path.name for path in tmp_path.glob('iter_*')) == kept
    assert (tmp_path / 'last_checkpoint').read_text() == str(last) == str(tmp_path / kept[-1])
    with pytest.raises(UserError, match='holds an earlier run'):
        runs.train(cfg)


def test_a_nan_loss_stops_the_run_before_anything_is_saved_over(toy_table, tmp_path):
    checkpoints = dict(by_epoch=False, interval=1, max_keep_ckpts=1)
    options = {'train_cfg.max_iters': 5, 'default_hooks.checkpoint': checkpoints}
    runner = make_runner(toy_table, tmp_path, options)

    def poison(_, __, tokens):
        return replace(tokens, values=tokens.values * torch.nan) if runner.iter == 2 else tokens

    runner.model.hints.affinity.register_forward_hook(poison)
    with pytest.raises(UserError, match='the loss is nan at step 3'):
        runner.train()
    assert [path.name for path in tmp_path.glob('iter_*')] == ['iter_2']
    assert all(parameter.isfinite().all() for parameter in runner.model.parameters())


def test_a_sample_that_is_too_long_is_found_before_the_first_step(tmp_path):
    rows = [{'images': [], 'question': 'Go?', 'answer': 'No.'}] * 20
    table = write_rows(tmp_path / 't.jsonl', [*rows, {**rows[0], 'answer': 'x' * 5000}])
    runner = make_runner(table, tmp_path, {'train_dataloader.sampler.shuffle': False})
    with pytest.raises(UserError, match=r't\.jsonl, line 21: 50\d\d tokens .* takes 4096'):
        runner.train()
    assert runner.iter == 0


def test_load_from_lets_new_hints_start_fresh_and_says_so(toy_table, tmp_path):
    first = runs.train(
        tiny_config(toy_table, tmp_path / 'a', {'val_cfg': None}, 'smolvlm-256m_camvid')
    )
    options = {'load_from': str(first), 'val_cfg': None, 'optim_wrapper.optimizer.lr': 0.0}
    cfg = tiny_config(toy_table, tmp_path / 'b', options)
    before, after = (load_file(path / 'model.safetensors') for path in (first, runs.train(cfg)))
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    log = next((tmp_path / 'b').glob('*/*.log')).read_text()
    assert 'start fresh: hints.affinity, hints.semantic, hints.question, fusion' in log

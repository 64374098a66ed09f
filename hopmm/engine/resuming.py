"""Checks that a resumed run has the same settings and data as the run that it continues."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.runner import EpochBasedTrainLoop

from hopmm.datasets.dataset import qa_datasets_in
from hopmm.engine.train_loop import QATrainLoop
from hopmm.errors import UserError
from hopmm.models.checkpoints.folder import Checkpoint, shard_like
from hopmm.models.checkpoints.settings import changes_between
from hopmm.readers.digests import changed_data, describe_data

_REMEDY = 'resume with the same settings, or start a new run from it with load_from'
_describe_data = lru_cache(maxsize=8)(describe_data)  # cached, because every checkpoint records it


def describe_plan(runner: Any) -> dict[str, Any]:
    """Describes what determines each step's samples and update. The world size does not."""
    groups = getattr(runner.optim_wrapper, 'param_groups', [])  # none before training starts
    cfg, loader = runner.cfg.to_dict(), runner.train_dataloader
    settings = {key: cfg.get(key) for key in ('optim_wrapper', 'param_scheduler')}
    loading = cfg.get('train_dataloader') or {}
    pipeline = loading.get('dataset', {}).get('pipeline')
    settings['train_dataloader'] = {'sampler': loading.get('sampler'), 'dataset.pipeline': pipeline}
    own_batch = (loader.batch_size or 0) * runner.world_size  # of mmengine's stock loops
    return {
        'seed': runner.shared_seed,
        'samples': len(loader.dataset),
        'global_batch_size': getattr(loader.batch_sampler, 'global_batch_size', own_batch),
        'steps_per_epoch': len(loader),
        'max_iters': runner.max_iters,
        'lr': sorted({group.get('initial_lr', group['lr']) for group in groups}),
        'data': [_describe_data(part) for part in qa_datasets_in(loader.dataset)],
        'settings': json.loads(json.dumps(settings, default=lambda value: type(value).__name__)),
    }


def check_same_run(
    checkpoint: Checkpoint, plan: Mapping[str, Any], model_cfg: Mapping | None
) -> None:
    """Raises a `UserError` if the run has changed. Keys that an old checkpoint lacks pass."""
    then = {**plan, **checkpoint.meta}
    for key in (key for key in plan if key not in ('data', 'settings')):
        if then[key] != plan[key]:
            raise UserError(
                f'{checkpoint.folder} was trained with {key} {then[key]}, and now it is '
                f'{plan[key]}; {_REMEDY}'
            )
    if found := next(changed_data(then['data'], plan['data']), None):
        files, change = found
        raise UserError(f'{checkpoint.folder} was trained on {files}, and {change}; {_REMEDY}')
    changes = changes_between(then['settings'], plan['settings'], '')
    if model_cfg and (trained_cfg := checkpoint.meta.get('config', {}).get('model')):
        changes.update(
            changes_between(trained_cfg, model_cfg, 'model', also=('freeze', 'freeze_embeddings'))
        )
    if changes:
        raise UserError(f'{checkpoint.folder}: {"; ".join(changes.values())}; {_REMEDY}')


def check_all_see(path: str | None, work_dir: str) -> None:
    """Checks that all ranks resume from the same step, which nodes with local disks may not."""
    steps = all_gather_object(Checkpoint.open(path).meta['iter'] if path else None)
    if len(set(steps)) > 1:
        raise UserError(
            f'{work_dir}: the processes find checkpoints of the steps {steps}; '
            'put the work folder on a shared disk, or copy it to every node'
        )


def resumes_in_mid_epoch(loop: Any) -> bool:
    """Whether the loop can resume in mid-epoch. mmengine's own epoch loop restarts the epoch."""
    return isinstance(loop, QATrainLoop) or not isinstance(loop, EpochBasedTrainLoop)


def share_out_moments(state: dict, optimizer: torch.optim.Optimizer) -> None:
    """Replaces each tensor of the optimizer's state with this rank's shard of it.

    The shard is copied, because a later save may delete the memory-mapped file.
    """
    weights = [weight for group in optimizer.param_groups for weight in group['params']]
    for index, moments in state['state'].items():
        for name, moment in moments.items():
            if torch.is_tensor(moment):
                moments[name] = shard_like(moment, weights[index]).clone()

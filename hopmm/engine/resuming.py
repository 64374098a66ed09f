"""What a resumed run must share with the run that it continues."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from hopmm.datasets.dataset import qa_datasets_in
from hopmm.errors import UserError
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.models.checkpoints.settings import changes_between

_REMEDY = 'resume with the same settings, or start a new run from it with load_from'


def describe_plan(runner: Any) -> dict[str, Any]:
    """What decides a step's samples and its update. The number of processes does not."""
    groups = getattr(runner.optim_wrapper, 'param_groups', [])  # none before training starts
    cfg, loader = runner.cfg.to_dict(), runner.train_dataloader
    settings = {key: cfg.get(key) for key in ('optim_wrapper', 'param_scheduler')}
    settings['train_dataloader'] = {'sampler': (cfg.get('train_dataloader') or {}).get('sampler')}
    return {
        'seed': runner.shared_seed,
        'samples': len(loader.dataset),
        'global_batch_size': getattr(loader.batch_sampler, 'global_batch_size', None),
        'steps_per_epoch': len(loader),
        'max_iters': runner.max_iters,
        'lr': sorted({group.get('initial_lr', group['lr']) for group in groups}),
        'data': [_describe_data(part) for part in qa_datasets_in(loader.dataset)],
        'settings': json.loads(json.dumps(settings, default=str)),
    }


def check_same_run(
    checkpoint: Checkpoint, plan: Mapping[str, Any], model_cfg: Mapping | None
) -> None:
    """A checkpoint from before a key was recorded is taken to agree with it."""
    then = {**plan, **checkpoint.meta}
    for key in (key for key in plan if key not in ('data', 'settings')):
        if then[key] != plan[key]:
            raise UserError(
                f'{checkpoint.folder} was trained with {key} {then[key]}, and now it is '
                f'{plan[key]}; {_REMEDY}'
            )
    for before, now in zip(then['data'], plan['data'], strict=False):
        for what, digest in now['digests'].items():
            if before['digests'][what] != digest:
                raise UserError(
                    f'{checkpoint.folder} was trained on {before["files"]}, and {now["files"]} '
                    f'now has other {what}; {_REMEDY}'
                )
    changes = changes_between(then['settings'], plan['settings'], '')
    if model_cfg and (trained_cfg := checkpoint.meta.get('config', {}).get('model')):
        changes.update(
            changes_between(trained_cfg, model_cfg, 'model', also=('freeze', 'freeze_embeddings'))
        )
    if changes:
        raise UserError(f'{checkpoint.folder}: {"; ".join(changes.values())}; {_REMEDY}')


@lru_cache(maxsize=8)  # every save asks
def _describe_data(dataset: Any) -> dict[str, Any]:
    """Frames count by their files' names alone, so that the data may move."""
    digests = {what: hashlib.sha256() for what in ('questions', 'answers', 'frames', 'fields')}
    for index in range(len(dataset)):
        row = dataset.get_data_info(index)
        names = [file.rpartition('/')[2] for file in row['footage'].files]
        values = (row['question'], row['history']), row['references'], (names, row['footage'][2:])
        for digest, value in zip(digests.values(), (*values, row['fields']), strict=True):
            digest.update(repr(value).encode('utf-8', 'backslashreplace'))
    return {
        'files': ', '.join(Path(file).name for file in dataset.files),
        'digests': {what: digest.hexdigest()[:16] for what, digest in digests.items()},
    }

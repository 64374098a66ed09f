"""Detects changes to the settings and data that a run's results depend on."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config

from hopmm.datasets.dataset import build_dataset, qa_datasets_in
from hopmm.models.checkpoints.settings import added_parts, changes_between
from hopmm.readers.digests import changed_data, describe_data

_IGNORED_KEYS = (
    *('work_dir', 'feature_cache', 'default_hooks', 'log_', 'visualizer', 'env_cfg', 'val_'),
    *('test_evaluator', 'test_dataloader.batch_size', 'compile', 'custom_imports'),
    *('train_dataloader.num_workers', 'test_dataloader.num_workers', 'test_cfg.allow_leakage'),
)
_TEST_KEYS = ('test_', 'model.max_new_tokens')


def describe_inputs(cfg: Config, tiny: bool, known: dict[str, list]) -> dict[str, Any]:
    """Describes a run's settings and data. `known` caches the datasets' hashes between runs."""
    data = {}
    for stage in ('train', 'test'):
        dataset = cfg[f'{stage}_dataloader'].dataset
        if repr(dataset) not in known:
            parts = qa_datasets_in(build_dataset(cfg, stage))
            known[repr(dataset)] = list(map(describe_data, parts))
        data[stage] = known[repr(dataset)]
    settings = json.dumps({**cfg.to_dict(), 'tiny': tiny}, default=lambda value: value.__name__)
    return {'settings': json.loads(settings), 'data': data}


def changed_inputs(then: Mapping, now: Mapping, is_tested: bool) -> Iterator[str]:
    before, after = then['settings'], now['settings']
    counted = ('pretrained', 'base', 'freeze', 'freeze_embeddings', 'max_new_tokens')
    skipped = _IGNORED_KEYS + _TEST_KEYS * (not is_tested)
    changes = changes_between(before, after, '', also=counted)
    if found := [text for key, text in changes.items() if not key.startswith(skipped)]:
        yield from found
        return
    # An empty part, such as `lora=dict()`, has no key that could differ.
    yield from (f'model.{part} is new' for part in added_parts(before['model'], after['model']))
    yield from (f'model.{part} is gone' for part in added_parts(after['model'], before['model']))
    for stage in ('train', 'test') if is_tested else ('train',):
        scored_anew = 'answers' if stage == 'test' else None
        for _, change in changed_data(then['data'][stage], now['data'][stage], scored_anew):
            yield change

"""Fills the feature cache on disk."""

import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import barrier
from torch.utils.data import DataLoader
from tqdm import tqdm

from hopmm.apis.runs import running_without_loops
from hopmm.config.components import build
from hopmm.datasets.dataset import to_outline, use_sampling
from hopmm.errors import UserError
from hopmm.models import HoP
from hopmm.registry import DATASETS
from hopmm.structures import Sample


@torch.no_grad()
def fill_cache(cfg: Config, stages: Sequence[str] = ('train', 'val', 'test')) -> str:
    """Stores what is missing for these data loaders. Under torchrun, the processes share it."""
    if not (cfg.get('feature_cache') or {}).get('folder'):
        raise UserError('the config has no feature_cache.folder; set it there, or give --folder')
    loaders = {
        stage: cfg[f'{stage}_dataloader'] for stage in stages if cfg.get(f'{stage}_dataloader')
    }
    if not loaders:
        raise UserError(f'{cfg.filename}: the config has no {" or ".join(stages)} data')
    with running_without_loops(cfg) as runner:
        model = runner.bare_model.eval()
        if not isinstance(model, HoP):
            raise UserError('only a HoP fills the cache; its heads read the same folder')
        cache: Any = model.feature_cache
        cache.is_writing = True
        work = []
        for stage, loader in loaders.items():
            dataset = build(DATASETS, loader['dataset'], f'{stage}_dataloader.dataset')
            use_sampling(dataset, model.video)
            work.append((stage, dataset, _distinct_rows(model, dataset)))
        _check_room(model, work)
        barrier()
        for stage, dataset, rows in work:
            own = [[row] for row in rows][runner.rank :: runner.world_size]
            workers = loaders[stage].get('num_workers', 0)
            batches = DataLoader(dataset, batch_sampler=own, num_workers=workers, collate_fn=list)
            for (sample,) in tqdm(batches, stage, unit='clip', disable=runner.rank > 0 or None):
                if isinstance(sample, Sample):  # training counts the bad rows that it may skip
                    model([sample], mode='features')
        barrier()
    return os.fspath(cfg.feature_cache.folder)


def _distinct_rows(model: HoP, dataset: Any) -> dict[int, int]:
    """A row for each input of the frozen parts, and how many frames it has."""
    reads = {name for source in model.frozen_sources() for name in source.reads}
    columns = [key for name, key in (('questions', 'question'), ('fields',) * 2) if name in reads]
    rows: dict[Any, tuple[int, int]] = {}
    for index in range(len(dataset)):
        info = dataset.get_data_info(index)
        key = (info['footage'], *(repr(info[column]) for column in columns))
        if info['footage'].files and key not in rows:
            rows[key] = index, len(to_outline(info).frames)
    return dict(rows.values())


def _check_room(model: HoP, work: Sequence[tuple[str, Any, dict[int, int]]]) -> None:
    """From the size of one clip's features."""
    cache: Any = model.feature_cache
    samples = (dataset[row] for _, dataset, rows in work for row in rows)
    if (first := next((s for s in samples if isinstance(s, Sample)), None)) is None:
        raise UserError('the data has no frames to cache')
    model([first], mode='features')
    frames = sum(sum(rows.values()) for _, _, rows in work)
    needed = sum(cache.touched.values()) / len(first.frames) * frames
    folders = {path.parents[1] for path in cache.touched}
    stored = sum(
        file.stat().st_size for folder in folders for file in folder.glob('*/*.safetensors')
    )
    free = shutil.disk_usage(cache.root).free
    if needed - stored > free:
        raise UserError(
            f'the features of {frames:,} frames need {(needed - stored) / 1e9:,.1f} GB more in '
            f'{cache.root.parent}, which has {free / 1e9:,.1f} GB free; name another --folder'
        )
    print(f'{frames:,} frames take {needed / 1e9:,.2f} GB; {stored / 1e9:,.2f} GB are there')

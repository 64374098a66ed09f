"""Fills the feature cache on disk."""

import os
import random
import shutil
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import barrier
from torch.utils.data import ConcatDataset, DataLoader
from tqdm import tqdm

from hopmm.apis.runs import running_without_loops
from hopmm.datasets.building import build_dataset
from hopmm.datasets.dataset import use_sampling
from hopmm.engine.batches import LoadedRows, PreparingLoader
from hopmm.engine.processes import on_main_process, start_patient_worker
from hopmm.errors import UserError
from hopmm.models import HoP
from hopmm.models.feature_cache import columns_read_by, fields_key
from hopmm.readers import Problem
from hopmm.structures import Sample

_PER_ROW_INPUTS = {'questions', 'fields'}


@torch.no_grad()
def fill_cache(cfg: Config, stages: Sequence[str] = ('train', 'val', 'test')) -> str:
    """Computes the frozen features that the disk cache lacks, as `hopmm cache` does.

    Under torchrun, every process calls this, and the ranks divide the work.

    Args:
        cfg: A config that sets `feature_cache.folder`.
        stages: The dataloaders whose data is cached. Those that the config lacks are skipped.

    Returns:
        The cache folder.

    Examples:
        ```python
        from hopmm.apis.caching import fill_cache
        from hopmm.config.loading import load_config

        cfg = load_config('hop_smolvlm-256m_camvid', {'feature_cache.folder': 'features'})
        fill_cache(cfg, ['train', 'val'])
        ```
    """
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
        datasets = [build_dataset(cfg, stage) for stage in loaders]
        for each in datasets:
            use_sampling(each, model.video)
        dataset: Any = ConcatDataset(datasets)
        infos = (each.get_data_info(index) for each in datasets for index in range(len(each)))
        rows, clips = _distinct_rows(model, infos)
        on_main_process(_check_disk_space, model, dataset, rows, clips)
        own = [[row] for row in rows[runner.rank :: runner.world_size]]
        workers = max(loader.get('num_workers', 0) for loader in loaders.values())
        batches = DataLoader(
            dataset,
            batch_sampler=own,
            num_workers=workers,
            collate_fn=list,
            worker_init_fn=partial(start_patient_worker, None),
        )
        loads = PreparingLoader(model, with_answers=False)(batches)
        for loaded in tqdm(
            loads, 'Caching', len(own), unit='clip', disable=runner.rank > 0 or None
        ):
            _store(model, loaded)
        barrier()
    return os.fspath(cfg.feature_cache.folder)


def _distinct_rows(model: HoP, infos: Iterable[dict]) -> tuple[list[int], int]:
    """Returns one row index for each distinct input of the frozen parts, and the clip count."""
    reads = {name for source in model.frozen_sources() for name in source.reads}
    columns = columns_read_by(model.frozen_sources())
    rows: dict[tuple, int] = {}
    for index, info in enumerate(infos):
        if info['footage'].files:
            question = info['question'] if 'questions' in reads else None
            rows.setdefault((info['footage'], question, fields_key(info['fields'], columns)), index)
    if not rows:
        raise UserError('the data has no frames to cache')
    return list(rows.values()), len({key[0] for key in rows})


def _store(model: HoP, loaded: list[Sample | Problem]) -> None:
    # Bad rows are ignored here. Training counts them against max_bad_rows.
    if samples := [row for row in loaded if isinstance(row, Sample)]:
        model.compute_tokens(loaded.batch if isinstance(loaded, LoadedRows) else samples)


def _check_disk_space(model: HoP, dataset: Any, rows: list[int], clips: int) -> None:
    """Estimates the disk space needed from a few random rows, and fails if it is not free.

    The rows are not seeded, because rows that an earlier call has cached would add no bytes.
    """
    cache: Any = model.feature_cache
    trials = random.SystemRandom().sample(rows, min(len(rows) // 10 + 1, 20))
    for row in trials:
        _store(model, [dataset[row]])
    needed = sum(
        size / len(trials) * (len(rows) if _PER_ROW_INPUTS & set(source.reads) else clips)
        for source, size in cache.bytes_written.items()
    )
    summary = f'the features of {clips:,} clips need about {needed / 1e9:,.1f} GB more'
    if needed and needed > (free := shutil.disk_usage(cache.root).free):
        raise UserError(
            f'{summary}, and {cache.root.parent} has {free / 1e9:,.1f} GB free; name another'
        )
    print(f'Room is checked: {summary}')

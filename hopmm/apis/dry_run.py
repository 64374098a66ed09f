"""Checks a config, its data and its weights, and estimates the cost of training."""

import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from hopmm.analysis.hollow import ProductCounter, build_hollow
from hopmm.analysis.memory import estimate_memory
from hopmm.apis.head_training import head_to_train
from hopmm.config.components import build
from hopmm.config.migrations import stored_qwen3_vl_parts
from hopmm.datasets.building import build_dataset
from hopmm.datasets.dataset import outlines_of, use_sampling
from hopmm.engine.data_checks import check_columns, check_held_out, hash_data
from hopmm.engine.processes import peak_host_bytes
from hopmm.errors import UserError, require_positive_int
from hopmm.evaluation.tables import as_columns
from hopmm.models import HoP
from hopmm.models.checkpoints.as_trained import starting_model
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.models.checkpoints.peft_folder import is_peft_folder, load_peft_folder
from hopmm.models.feature_cache import MemoryFeatureCache
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.runtime.building import build_cache, wants_sharding
from hopmm.models.runtime.precision import choose_precision
from hopmm.registry import MODELS
from hopmm.structures import Sample
from hopmm.utils.devices import default_device

_CUDA_CONTEXT = 1e9
_ANSWERING = {'val': 'Validation', 'test': 'Testing'}


def dry_run(cfg: Config, processes: int = 1) -> str:
    """Checks a training run without training, as `hopmm train --dry-run` does.

    Pretrained weights that are missing are downloaded.

    Args:
        cfg: The config to check.
        processes: The world size to plan for.

    Returns:
        A report with the parameter count, the number of steps and, for a `HoP`, the estimated
            memory of each process in training, validation and testing.

    Examples:
        ```python
        from hopmm.apis.dry_run import dry_run
        from hopmm.config.loading import load_config

        print(dry_run(load_config('hop_llava-1.5-7b_lingoqa'), processes=8))
        ```
    """
    if cfg.get('train_dataloader') is None or cfg.get('train_cfg') is None:
        raise UserError(f'{cfg.filename}: the config has no `train_dataloader` or `train_cfg`')
    device = default_device()
    with DefaultScope.overwrite_default_scope('hopmm'):
        program = peak_host_bytes()
        validates = cfg.get('val_dataloader') and cfg.get('val_cfg') is not None
        stages = ['train', 'val'] if validates else ['train']
        datasets = {stage: build_dataset(cfg, stage) for stage in stages}
        cfg = deepcopy(cfg)
        cfg.model.update(stored_qwen3_vl_parts(cfg.model, starting_model(cfg)))
        head = head_to_train(cfg)
        _check_weights(cfg)
        model = build_hollow(cfg.model)
    for stage, dataset in datasets.items():
        check_columns(model, dataset, is_holdout=stage == 'val')
    if 'val' in datasets and cfg.get('default_hooks', {}).get('checkpoint', {}).get('save_best'):
        check_held_out(datasets['train'], datasets['val'], hash_data(datasets['train']), cfg)

    size, max_tokens = map(cfg.train_dataloader.get, ('batch_size', 'max_tokens'))
    batch = cfg.train_cfg.get('global_batch_size') or (size or 1) * processes
    if batch < processes:
        raise UserError(f'train_cfg.global_batch_size is {batch}, below the {processes} processes')
    samples, share = len(datasets['train']), math.ceil(batch / processes)
    if (steps := cfg.train_cfg.get('max_iters')) is None:
        require_positive_int('train_cfg.max_epochs', cfg.train_cfg.get('max_epochs'))
        steps = cfg.train_cfg.max_epochs * math.ceil(samples / batch)
    size = min(size or (share if max_tokens else 1), share)
    passes = f'{math.ceil(share / size)} pass(es) of up to {size} a step'
    if max_tokens:
        passes = f'passes of up to {size} samples and {max_tokens:,} tokens'
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    lines = [
        'The config, its data and its weights are in order.',
        f'Parameters: {sum(w.numel() for w in model.parameters()) / 1e6:,.1f} M, '
        f'of which {trainable / 1e6:,.1f} M train.',
        f'Steps: {steps:,} of {batch} samples, from {samples:,}. Each of {processes} process(es) '
        f'makes {passes}.',
    ]
    if head:
        lines.append('A head trains first. The estimate below counts neither it nor its words.')
    if not isinstance(model, HoP):
        datasets['train'][0]  # Loading a sample checks that its files can be read.
        return '\n'.join(lines)
    model.feature_cache = MemoryFeatureCache()
    batches = {stage: _largest_batch(cfg, model, stage, data) for stage, data in datasets.items()}
    batches['train'] = batches['train'][:1] * min(size, samples)
    if cfg.get('test_dataloader'):
        try:
            batches['test'] = _largest_batch(cfg, model, 'test', build_dataset(cfg, 'test'))
        except UserError as error:  # training does not need the test set
            lines.append(f'Testing is not sized, and would fail: {error}')
    lines += _describe_memory(cfg, model, batches, processes, device, program)
    return '\n'.join(lines)


def _check_weights(cfg: Config) -> None:
    """Checks that the weights fit the model. Large parts are memory-mapped, so this is cheap."""
    start = cfg.get('load_from')
    is_stored = start and not is_peft_folder(start)
    checkpoint = Checkpoint.open(start, best=not cfg.get('resume')) if is_stored else None
    model = build(MODELS, cfg.model, 'model')
    if isinstance(model, HoP) and checkpoint is None:
        model.adapter.check_neighbours(model.encoder, model.llm)
    load_pretrained(model, as_stored=True)
    if isinstance(model, HoP):
        model.check_hints()
        model.check_training()
        model.llm.prepare()
    if checkpoint is not None:
        checkpoint.check_fit(model, cfg.model, allow_new_hints=not cfg.get('resume'))
    elif start:
        load_peft_folder(start, model)


@torch.no_grad()
def _largest_batch(cfg: Config, model: HoP, stage: str, dataset: Any) -> list[Sample]:
    """Checks every prompt's length, and returns a batch of the longest sample, with real frames."""
    known, lengths, training = dict[Any, int](), list[int](), stage == 'train'
    use_sampling(dataset, model.video)
    with ProductCounter():
        for sample in outlines_of(dataset):
            prompt = model.measure(sample, training, known)
            if model.reducer is None:  # or else the length depends on the real frames
                model.llm.check_length(sample, prompt, 0 if training else model.max_new_tokens)
            lengths.append(len(prompt.ids) + len(prompt.answer))
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    longest = list(islice((row for i in by_length if isinstance(row := dataset[i], Sample)), 1))
    with ProductCounter():  # The frames' real sizes may make the prompt longer.
        model.check_lengths(longest, training)
    return longest * min(cfg[f'{stage}_dataloader'].get('batch_size', 1), len(dataset))


def _describe_memory(
    cfg: Config,
    model: HoP,
    batches: dict[str, list[Sample]],
    processes: int,
    device: torch.device,
    program: float,
) -> Iterator[str]:
    precision = choose_precision(cfg.get('precision', 'auto'), device)
    is_sharded = processes > 1 and wants_sharding(cfg.get('model_wrapper_cfg'))
    on_gpu = device.type == 'cuda'

    def estimate(stage: str) -> dict[str, float]:
        batch = batches[stage]
        limit = cfg.train_dataloader.get('max_tokens') if stage == 'train' else None
        parts = estimate_memory(
            model, batch[0], len(batch), processes, is_sharded, precision, on_gpu, stage, limit
        )
        parts['the program itself'] = _CUDA_CONTEXT if on_gpu else program
        return {**parts, 'all': sum(parts.values())}

    engine = 'FSDP2' if is_sharded else 'DDP' if processes > 1 else 'one process'
    yield f'Estimated memory for each process ({device.type}, {precision}, {engine}), in GB:'
    training = estimate('train')
    yield as_columns([[f'  {name}', f'{size / 1e9:6.1f}'] for name, size in training.items()])
    for stage in filter(batches.get, _ANSWERING):
        peak, rows = estimate(stage)['all'], len(batches[stage])
        key = f'{stage}_dataloader.batch_size'
        advice = f' That is more than training; if it does not fit, lower {key}.'
        yield (
            f'{_ANSWERING[stage]} peaks at {peak / 1e9:.1f} GB, in batches of {rows}.'
            + advice * (peak > training['all'] and rows > 1)
        )
    cache = build_cache(model, cfg.get('feature_cache'))
    where = 'GPU' if cache.on_device and on_gpu else 'host'
    size = cache.max_bytes / 1e9
    yield f'The feature cache grows by up to {size:g} GB of {where} memory beside that.'

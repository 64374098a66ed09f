"""Trains a recipe for a few steps: its memory, the device's busy time, and its FLOPs."""

from collections.abc import Generator, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook

from benchmarking.gpu_report.fitting import check_fit, setting_for, training_bytes
from benchmarking.gpu_report.plan import Note
from benchmarking.gpu_report.profiling import FlopCount, busy_seconds, device_profiler
from benchmarking.hd_table import ANSWER, HEIGHT, QUESTION, WIDTH, write_hd_table
from benchmarking.setting import Setting
from benchmarking.timing import now
from benchmarking.training import build_runner
from hopmm.analysis.hollow import build_hollow
from hopmm.engine.host_memory import peak_host_bytes
from hopmm.structures import Frame, Sample

_PASSES = 2  # micro-batches; the second, like any later one, runs with gradients already in memory
_STEPS = 64  # more than are run, so that the loader's workers never fall idle
_PREFETCH = 2  # batches for each worker, by DataLoader's default


def measure(note: Note, tiny: bool, config: str, frames: int) -> None:
    frames = min(frames, 2) if tiny else frames
    setting = setting_for(
        config, tiny, frames=frames, questions=1, tokens=1, batch_size=1, rounds=1
    )
    loader = setting.cfg.train_dataloader
    size = 1 if tiny else loader.batch_size
    samples = min(_PASSES * size, setting.cfg.train_cfg.global_batch_size)
    note(frames=frames, batch_size=size, samples=samples)

    blank = Frame(np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    sample = Sample(QUESTION, [blank] * frames, [ANSWER])
    estimate = training_bytes(setting, build_hollow(setting.model_cfg()), sample, size)
    if not check_fit(note, setting.device, estimate):
        return
    table = write_hd_table(Path.cwd(), _STEPS, samples, frames)
    runner = build_runner(
        setting,
        table,
        {'batch_size': size, 'sampler': {'type': 'GlobalBatchSampler', 'shuffle': False}},
        train_cfg={'max_epochs': 1, 'global_batch_size': samples},
        # mmengine's logger resets CUDA's peak memory.
        default_hooks={'checkpoint': None, 'logger': None},
    )
    runner.register_hook(_Driver(_watch(note, setting, 0 if tiny else 2)), 'LOWEST')
    runner.train()


def _watch(note: Note, setting: Setting, seconds: float) -> Iterator[None]:
    """Measures the steps after the first, which is not timed. Each `yield` lets one step run."""
    device = setting.device
    # Until the batches that were loaded during the first step are used up.
    yield from _steps(device, 1, _PREFETCH * setting.loader_workers, 2 * seconds)
    _, step_seconds = yield from _steps(device, 2, 8, seconds)
    note(step_seconds=step_seconds, **_peak_memory(device))

    with device_profiler(device) as profiler:
        count, profiled_seconds = yield from _steps(device, 2, 4, seconds)
    if busy := busy_seconds(profiler, device):
        note(profiled_seconds=profiled_seconds, busy_seconds=busy / count)
    else:
        note(failed='the profiler saw no kernels; CUPTI is missing or not permitted')

    with FlopCount() as flops:
        yield
    note(flops=flops.total)


def _steps(
    device: torch.device, least: int, most: int, seconds: float
) -> Generator[None, None, tuple[int, float]]:
    """Lets steps run for about `seconds`, and returns their number and mean time.

    It synchronises only before the first and after the last.
    """
    count, start = 0, now(device)
    while count < least or (count < most and perf_counter() - start < seconds):
        yield
        count += 1
    return count, (now(device) - start) / count


class _Driver(Hook):
    """Advances `script` after each step, and stops the run at its end."""

    def __init__(self, script: Iterator[None]) -> None:
        self.script = script

    def after_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        try:
            next(self.script)
        except StopIteration:
            runner.train_loop.stop_training = True


def _peak_memory(device: torch.device) -> dict[str, int]:
    if device.type != 'cuda':
        return dict.fromkeys(('allocated', 'reserved'), peak_host_bytes())
    return {
        'allocated': torch.cuda.max_memory_allocated(device),
        'reserved': torch.cuda.max_memory_reserved(device),
    }

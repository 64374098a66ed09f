"""Seconds, memory and stages of a piece of work, and their report."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from hopmm.evaluation.tables import as_columns
from hopmm.utils.compat.glibc_malloc import release_freed_memory

Stages = Mapping[str, list[tuple[Any, str]]]
"""Maps each stage to the (object, method) pairs to time. `llm` becomes prefill and decoding."""


@dataclass
class Timings:
    """One contestant's measurements. The first round is a warm-up, and is left out."""

    device: torch.device
    questions: int = 0
    rounds: list[float] = field(default_factory=list)
    stages: list[dict[str, float]] = field(default_factory=list)
    weights: int = 0
    """The weights' bytes, if models share the process. The peak adds round one's growth."""
    peak_bytes: int = 0
    _held: int = 0
    _start: float = 0.0
    _last_stage_end: float = 0.0

    @property
    def seconds(self) -> list[float]:
        return self.rounds[1:]

    def stage(self, name: str) -> float:
        return median(stages[name] for stages in self.stages[1:])

    def begin(self) -> None:
        if not self.rounds:
            release_freed_memory()
            _reset_peak(self.device)
            self._held = _peak(self.device)
        self.stages.append(defaultdict(float))
        self._start = self._last_stage_end = now(self.device)

    def end(self) -> None:
        self.rounds.append(now(self.device) - self._start)
        if not self.weights:
            self.peak_bytes = _peak(self.device)
        elif len(self.rounds) == 1:
            self.peak_bytes = self.weights + _peak(self.device) - self._held

    def lap(self, stage: str) -> None:
        """Adds the time since the previous stage ended to this stage."""
        since, self._last_stage_end = self._last_stage_end, now(self.device)
        self.stages[-1][stage] += self._last_stage_end - since

    @contextmanager
    def watching(self, stages: Stages) -> Iterator[None]:
        with ExitStack() as patches:
            for name, methods in stages.items():
                for owner, method in methods:
                    timed = partial(self._timed, name, getattr(owner, method))
                    timed.__wrapped__ = getattr(owner, method)  # type: ignore[attr-defined]
                    patches.enter_context(patch.object(owner, method, timed))
            yield

    def _timed(self, name: str, run: Callable, *args: Any, **kwargs: Any) -> Any:
        if name == 'llm':
            # A decoding step has one token for each question; a prompt's suffix has more.
            is_step = kwargs['inputs_embeds'].shape[:2].numel() <= self.questions
            name = 'decoding' if is_step else 'prefill'
        if not self.stages:
            return run(*args, **kwargs)
        # Read first, so that the nested backward calls of activation checkpointing count once.
        before, start = self.stages[-1][name], now(self.device)
        result = run(*args, **kwargs)
        self._last_stage_end = now(self.device)
        self.stages[-1][name] = before + self._last_stage_end - start
        return result


def now(device: torch.device) -> float:
    if device.type == 'cuda':
        torch.cuda.synchronize(device)
    return perf_counter()


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of a large product."""
    side = 8192 if device.type == 'cuda' else 2048
    matrix, best = torch.randn(side, side, device=device, dtype=dtype), float('inf')
    for _ in range(6):
        start = now(device)
        torch.nn.functional.linear(matrix, matrix)
        best = min(best, now(device) - start)
    return 2 * side**3 / best


def report(results: Mapping[str, Timings]) -> str:
    """Formats the results as a table. The first is the baseline, and a ratio above 1 is faster."""
    peer = next(iter(results.values()))
    rows = [['', 'Median (s)', 'Least to most', 'Speed', 'Peak (GB)', 'Stages (s)']]
    for name, each in results.items():
        middle = median(each.seconds)
        stages = {stage: each.stage(stage) for stage in each.stages[-1]}
        stages['the rest'] = max(middle - sum(stages.values()), 0)
        rows.append(
            [
                name,
                f'{middle:.3f}',
                f'{min(each.seconds):.3f} to {max(each.seconds):.3f}',
                f'{median(peer.seconds) / middle:.2f}x',
                f'{each.peak_bytes / 1e9:.1f}',
                ', '.join(f'{stage} {seconds:.3f}' for stage, seconds in stages.items()),
            ]
        )
    return as_columns(rows)


def peak_host_bytes(process: int | str) -> int:
    """Returns a process's peak resident memory, on Linux."""
    status = Path(f'/proc/{process}/status').read_text()
    return 1024 * int(re.findall(r'VmHWM:\s*(\d+)', status)[0])


def _reset_peak(device: torch.device) -> None:
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path('/proc/self/clear_refs').write_text('5')


def _peak(device: torch.device) -> int:
    """Returns the peak memory in bytes. For a CPU it is known only on Linux, and is otherwise 0."""
    if device.type == 'cuda':
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        return peak_host_bytes('self')
    return 0

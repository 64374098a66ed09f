"""Seconds, memory and stages of a piece of work, and their report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from statistics import median
from time import perf_counter
from timeit import repeat
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.functional import linear

from benchmarking.processes import host_bytes
from hopmm.evaluation.tables import as_columns
from hopmm.utils.compat.cpu import release_freed_memory

Stages = Mapping[str, list[tuple[Any, str]]]
"""Maps each stage to the (object, method) pairs to time."""


def now() -> float:
    """The time, once the GPU has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()


class Timings:
    """One contestant's measurements. The first round is a warm-up, and is left out.

    Args:
        weights: The weights' bytes, if models share the process. The peak adds round one's growth.
        clock: Returns the time in seconds.
    """

    def __init__(self, weights: int = 0, clock: Callable[[], float] = now) -> None:
        self.weights, self.clock, self.peak_bytes = weights, clock, 0
        self.rounds: list[float] = []
        self.stages: list[dict[str, float]] = []

    @property
    def seconds(self) -> list[float]:
        return self.rounds[1:]

    def stage(self, name: str) -> float:
        return median(stages[name] for stages in self.stages[1 : len(self.rounds)])

    def begin(self) -> None:
        if not self.rounds:
            _reset_peak()
            self._held = peak_bytes()
        self.stages.append(defaultdict(float))
        self._start = self._last_stage_end = self.clock()

    def end(self) -> None:
        self.rounds.append(self.clock() - self._start)
        if not self.weights:
            self.peak_bytes = peak_bytes()
        elif len(self.rounds) == 1:
            self.peak_bytes = self.weights + peak_bytes() - self._held

    def next_round(self) -> None:
        self.end()
        self.begin()

    def lap(self, stage: str) -> None:
        """Adds the time since the previous stage ended to this stage."""
        since, self._last_stage_end = self._last_stage_end, self.clock()
        self.stages[-1][stage] += self._last_stage_end - since

    @contextmanager
    def watching(self, stages: Stages) -> Iterator[None]:
        """Begins a round, and times these stages in it and in the next ones."""
        with wrapping(stages, self._timed):
            self.begin()
            yield

    def _timed(self, name: str, run: Callable[[], Any]) -> Any:
        # Read first, so that the nested backward calls of activation checkpointing count once.
        before, start = self.stages[-1][name], self.clock()
        result = run()
        self._last_stage_end = self.clock()
        self.stages[-1][name] = before + self._last_stage_end - start
        return result


@contextmanager
def wrapping(stages: Stages, around: Callable[[str, Callable[[], Any]], Any]) -> Iterator[None]:
    """Hands each call of these methods to `around`, with its stage's name."""

    def wrap(name: str, run: Callable) -> Callable:
        return wraps(run)(lambda *args, **kwargs: around(name, partial(run, *args, **kwargs)))

    with ExitStack() as patches:
        for name, methods in stages.items():
            for owner, method in methods:
                wrapped = wrap(name, getattr(owner, method))
                patches.enter_context(patch.object(owner, method, wrapped))
        yield


def take_turns(
    contestants: Mapping[str, Callable], inputs: Iterable, clock: Callable[[], float] = now
) -> dict[str, Timings]:
    """Times all on one input before the next, so that the machine's drift affects all alike."""
    results = {name: Timings(clock=clock) for name in contestants}
    for given in inputs:
        for name, run in contestants.items():
            results[name].begin()
            run(given)
            results[name].end()
    return results


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of a large product."""
    side = 8192 if device.type == 'cuda' else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    seconds = repeat(lambda: linear(matrix, matrix), timer=now, repeat=6, number=1)
    return 2 * side**3 / min(seconds)


def spread(values: Sequence[float]) -> str:
    return f'{median(values):.3f} ({min(values):.3f} to {max(values):.3f})'


def report(results: Mapping[str, Timings]) -> str:
    """Formats the results as a table. The first is the baseline, and a ratio above 1 is faster."""
    baseline = median(next(iter(results.values())).seconds)
    rows = [['', 'Median (s), least to most', 'Speed', 'Peak (GB)', 'Stages (s)']]
    for name, each in results.items():
        stages = {stage: each.stage(stage) for stage in each.stages[1]}
        stages['the rest'] = max(median(each.seconds) - sum(stages.values()), 0)
        parts = ', '.join(f'{stage} {seconds:.3f}' for stage, seconds in stages.items())
        speed, peak = baseline / median(each.seconds), each.peak_bytes / 1e9
        rows.append([name, spread(each.seconds), f'{speed:.2f}x', f'{peak:.1f}', parts])
    return as_columns(rows)


def peak_bytes() -> int:
    """Returns the peak memory. For a CPU it is known only on Linux, and is otherwise 0."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    with suppress(OSError):
        return host_bytes()
    return 0


def _reset_peak() -> None:
    release_freed_memory()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path('/proc/self/clear_refs').write_text('5')

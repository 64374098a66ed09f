"""Runs the model on batches of windows, and gathers the answers from all the processes."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import isfinite
from time import monotonic
from typing import Any, NamedTuple

import torch
from mmengine.dist import all_gather_object, is_distributed

from hopmm.errors import EngineError, UserError
from hopmm.labelling.journal import WindowAnswer
from hopmm.labelling.loading import Batch, Window
from hopmm.models.runtime.building import attach_cache
from hopmm.readers import Problem
from hopmm.structures import Features

_EXCHANGE_SECONDS = 5.0  # each exchange waits for the slowest process's batch


class BatchResult(NamedTuple):
    answers: list[WindowAnswer]
    problems: list[Problem]
    windows: int
    """The number of windows that are finished, whether answered or skipped."""


class WindowCache:
    """A `MemoryFeatureCache` that keeps a frame's features until its last window, and no longer."""

    def __init__(self) -> None:
        self._entries: dict[Any, Features] = {}
        self._waiting: dict[str, set[Hashable]] = {}

    def get(self, key: Hashable) -> Features | None:
        return self._entries.get(key)

    def put(self, key: Hashable, features: Features) -> None:
        self._entries[key] = features

    def clear(self) -> None:
        self._entries.clear()

    def end_batch(self, batch: Batch) -> None:
        """Evicts features that no task still needs. Each worker has its own task."""
        latest = {**self._waiting, batch.task: batch.waiting}
        self._waiting = {task: frames for task, frames in latest.items() if frames}
        waiting = set[Hashable]().union(*self._waiting.values())
        self._entries = {k: v for k, v in self._entries.items() if not waiting.isdisjoint(k)}


class Labeller:
    """Answers batches. It takes over the model's feature cache."""

    def __init__(self, model: Any, batch_size: int, max_new_tokens: int) -> None:
        self.model, self.batch_size, self.max_new_tokens = model, batch_size, max_new_tokens
        self._cache = WindowCache()
        self._given_up: set[str] = set()
        attach_cache(model.requires_grad_(False), self._cache)  # only frozen features are kept

    def __call__(self, batch: Batch) -> BatchResult:
        """Answers a batch. If the model refuses a recording, its remaining windows are skipped."""
        problems = list(batch.problems)
        answers = self._answer_or_give_up(batch.windows, batch, problems)
        self._cache.end_batch(batch)
        return BatchResult(answers, problems, len(batch.windows) + batch.passed_over)

    def _answer_or_give_up(
        self, windows: Sequence[Window], batch: Batch, problems: list[Problem]
    ) -> list[WindowAnswer]:
        windows = [window for window in windows if window.origin not in self._given_up]
        try:
            return list(self._answer(windows, batch))
        except EngineError:  # it is no fault of these recordings
            raise
        except UserError as error:
            if len(windows) > 1:
                return [a for w in windows for a in self._answer_or_give_up([w], batch, problems)]
            origin = windows[0].origin
            self._given_up.add(origin)
            problems.append(Problem(origin, str(error).removeprefix(f'{origin}: ')))
            return []

    @torch.no_grad()
    def _answer(self, windows: Sequence[Window], batch: Batch) -> Iterator[WindowAnswer]:
        asked = [(w, *pair) for w in windows for pair in zip(w.queries, w.samples, strict=True)]
        for start in range(0, len(asked), self.batch_size):
            part = asked[start : start + self.batch_size]
            samples = [sample for *_, sample in part]
            inputs = batch.prepared.select(samples) if batch.prepared else samples
            predictions = self.model(inputs, mode='predict', max_new_tokens=self.max_new_tokens)
            for (window, query, _), prediction in zip(part, predictions, strict=True):
                if not isfinite(prediction.log_prob or 0):
                    raise UserError("the model's logits are not finite; its weights may be damaged")
                footage = window.footage
                yield WindowAnswer(query, window.number, footage.start, footage.end, prediction)


def from_all_processes(results: Iterable[BatchResult]) -> Iterator[list[BatchResult]]:
    """Gathers all ranks' new results every few seconds, so that they need no shared disk."""
    results = iter(results)
    while True:
        own, deadline = [], monotonic() + _EXCHANGE_SECONDS * is_distributed()
        for result in results:
            own.append(result)
            if monotonic() >= deadline:
                break
        if not (new := [result for share in all_gather_object(own) for result in share]):
            return
        yield new

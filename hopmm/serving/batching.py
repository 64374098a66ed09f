"""One thread runs the model, on as many of the waiting questions as fit a batch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch

from hopmm.serving.jobs import Job
from hopmm.serving.limits import Limits
from hopmm.serving.protocol import ApiError
from hopmm.serving.reading import Question
from hopmm.structures import PreparedBatch, Sample
from hopmm.utils.compat.cpu import release_freed_memory

_LINGER = 0.01  # seconds that an idle model waits, so that requests sent together run together
_TRIM_EVERY = 5  # batches
_Result = TypeVar('_Result')


class Batcher:
    def __init__(self, model: Any, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.taken_slots = 0
        self._waiting: list[Job] = []
        self._changed = threading.Condition()
        self._thread = ThreadPoolExecutor(1, 'model')
        self._is_running = False
        self._batches = count(1)

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Reserves a place in the queue before the body is read, which also bounds the memory."""
        with self._changed:
            if self.taken_slots >= self.limits.max_queue:
                raise ApiError(429, f'{self.taken_slots} requests are ahead; retry', 'queue_full')
            self.taken_slots += 1
        try:
            yield
        finally:
            with self._changed:
                self.taken_slots -= 1

    @contextmanager
    def submitted(self, question: Question) -> Iterator[Job]:
        """Queues a question. Leaving the context withdraws it, or stops its decoding."""
        job = Job(question)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
            self._start_if_idle()
        try:
            yield job
        finally:
            job.withdraw()
            with self._changed:
                self._waiting = [other for other in self._waiting if other is not job]

    def run_alone(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the model's thread, between two batches."""
        return self._thread.submit(work).result()

    def _start_if_idle(self) -> None:
        if self._waiting and not self._is_running:
            self._is_running = True
            self._thread.submit(self._run_a_batch)

    def _run_a_batch(self) -> None:
        size = self.limits.max_batch
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) >= size, _LINGER)
            jobs, self._waiting = self._waiting[:size], self._waiting[size:]
        try:
            self._answer(jobs)
            if next(self._batches) % _TRIM_EVERY == 0:
                release_freed_memory()
        finally:
            with self._changed:
                self._is_running = False
                self._start_if_idle()

    @torch.no_grad()
    def _answer(self, jobs: Sequence[Job]) -> None:
        jobs = [job for job in jobs if job.is_wanted and not job.finish_reason]
        if not jobs:
            return
        try:
            self._run_model(jobs)
            return
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
        for job in jobs:  # retry each alone, so that one bad request does not fail the others
            self._answer([job])

    def _run_model(self, jobs: Sequence[Job]) -> None:
        self.model(
            _batch_of([job.question for job in jobs]),
            mode='predict',
            max_new_tokens=max(job.question.max_tokens for job in jobs),
            listener=lambda row, progress: jobs[row].hear(progress),
        )


class EngineBatcher(Batcher):
    """The batcher for a `RemoteLLM`. Only embedding is batched; each request decodes separately."""

    def _run_model(self, jobs: Sequence[Job]) -> None:
        llm, batch = self.model.llm, _batch_of([job.question for job in jobs])
        longest = max(job.question.max_tokens for job in jobs)
        prompts = llm.embed_prompts(batch, self.model.embed_frames(batch), longest)
        for job, prompt in zip(jobs, prompts, strict=True):
            job.continue_with(partial(self._ask_engine, job, prompt))

    async def _ask_engine(self, job: Job, prompt: torch.Tensor) -> None:
        sample, max_tokens = job.question.sample, job.question.max_tokens
        await self.model.llm.answer(sample, prompt, max_tokens, lambda _, news: job.hear(news))


def _batch_of(questions: Sequence[Question]) -> Sequence[Sample]:
    samples = [question.sample for question in questions]
    prepared = [question.prepared for question in questions if question.prepared]
    return PreparedBatch.join(prepared).select(samples) if prepared else samples

"""One thread runs the model, on as many of the waiting questions as fit a batch."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import torch

from hopmm.compat.glibc_malloc import release_freed_memory
from hopmm.errors import UserError
from hopmm.serving.limits import Limits
from hopmm.serving.protocol import ApiError
from hopmm.serving.reading import Question
from hopmm.structures import PreparedBatch, Progress, Sample

_LINGER = 0.01  # seconds that an idle model waits, so that requests sent together run together
_TRIM_EVERY = 5  # batches
_Result = TypeVar('_Result')


class Job:
    """A question on its way. The model's thread tells it the answer, and a request reads that."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.is_wanted = True
        self.text = ''
        self._sent = 0
        self.finish_reason: str | None = None
        self.usage: dict[str, int] = {}
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[str | ApiError | None] = asyncio.Queue()

    async def pieces(self) -> AsyncIterator[str]:
        while (news := await self._news.get()) is not None:
            if isinstance(news, ApiError):
                raise news
            yield news

    def hear(self, progress: Progress) -> bool:
        """Passes on the text that can no longer change, and says whether it wants more."""
        text, stops = progress.text, self.question.stop
        ends = [text.index(stop) for stop in stops if stop in text]
        if ends or progress.has_ended:
            text, self.finish_reason = text[: min(ends, default=None)], 'stop'
        elif progress.answer_tokens >= self.question.max_tokens:
            self.finish_reason = 'length'
        else:
            text = _without_a_stops_start(text.rstrip('\ufffd').rstrip(), stops)  # half a character
        if not progress.text:  # all so far has turned out to be reasoning
            self._sent = 0
        if piece := text[self._sent :]:
            self._sent = len(text)
            self._tell(piece)
        self.text = text
        if self.finish_reason:
            used = progress.prompt_tokens, progress.answer_tokens
            self.usage = dict(
                prompt_tokens=used[0], completion_tokens=used[1], total_tokens=sum(used)
            )
            self._tell(None)
        return self.is_wanted and not self.finish_reason

    def fail(self, error: Exception) -> None:
        if isinstance(error, UserError):
            self._tell(ApiError(400, str(error)))
        else:
            logging.getLogger('uvicorn.error').error('A request failed', exc_info=error)
            self._tell(ApiError(500, "the model failed on this request; see the server's log"))

    def _tell(self, news: str | ApiError | None) -> None:
        if self.is_wanted:
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)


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
        """Taken before a body is read, so that the slots bound the memory too."""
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
        """Leaving it withdraws the question, or stops its answer."""
        job = Job(question)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
            self._start_if_idle()
        try:
            yield job
        finally:
            job.is_wanted = False
            with self._changed:
                self._waiting = [other for other in self._waiting if other is not job]

    def run_alone(self, work: Callable[[], _Result]) -> _Result:
        """Runs it on the model's thread, between two batches."""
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
            self.model(
                _batch_of([job.question for job in jobs]),
                mode='predict',
                max_new_tokens=max(job.question.max_tokens for job in jobs),
                listener=lambda row, progress: jobs[row].hear(progress),
            )
            return
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
        for job in jobs:  # so that one request's fault is not the others'
            self._answer([job])


def _batch_of(questions: Sequence[Question]) -> Sequence[Sample]:
    samples = [question.sample for question in questions]
    prepared = [question.prepared for question in questions if question.prepared]
    return PreparedBatch.join(prepared).select(samples) if prepared else samples


def _without_a_stops_start(text: str, stops: Sequence[str]) -> str:
    begun = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)]

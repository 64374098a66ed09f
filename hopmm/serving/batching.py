"""One thread runs the model on the waiting requests, and a `Job` carries each answer back."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, TypeVar

import torch

from hopmm.errors import EngineError, UserError
from hopmm.serving.limits import Limits
from hopmm.serving.protocol import ApiError
from hopmm.serving.reading import ParsedRequest
from hopmm.structures import PreparedBatch, Progress, Sample, TokenLogProb
from hopmm.utils.compat.cpu import release_freed_memory

_News = tuple[str, int] | ApiError | None
"""More text with the number of tokens so far, an error, or the end."""
# transformers may remove these strings' spaces once they are whole.
_TIDIED = (" n't", " 've", " 're", " ' ")
_log = logging.getLogger('uvicorn.error')
_LINGER = 0.01  # seconds that an idle model waits, so that requests sent together run together
_TRIM_EVERY = 5  # batches
_Result = TypeVar('_Result')


class Job:
    """One request's state. The model's thread writes the answer, and the handler reads it."""

    def __init__(self, request: ParsedRequest) -> None:
        self.request = request
        self.is_wanted = True
        self.text = self.sent = ''
        self.finish_reason: str | None = None
        self.usage: dict[str, int] = {}
        self.error: ApiError | None = None
        self._log_probs: list[TokenLogProb] = []
        self._taken = self._read = 0  # indices into _log_probs
        self.first_token_time = 0.0
        self._task: asyncio.Task | None = None
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[_News] = asyncio.Queue()

    async def pieces(self) -> AsyncIterator[str]:
        while (news := await self._news.get()) is not None:
            if isinstance(news, ApiError):
                raise news
            piece, self._read = news
            yield piece
        self._read = len(self._log_probs)

    def take_log_probs(self) -> list[TokenLogProb] | None:
        """Returns the log probabilities of the pieces read since the last call, if requested."""
        new, self._taken = self._log_probs[self._taken : self._read], self._read
        return None if self.request.sample.top_logprobs is None else new

    def hear(self, progress: Progress) -> bool:
        """Sends on the text that can no longer change, and returns whether to keep decoding."""
        self.first_token_time = self.first_token_time or monotonic()
        wants_log_probs = self.request.sample.top_logprobs is not None
        if wants_log_probs and not (progress.latest or progress.has_ended):
            raise UserError("logprobs: this model's own `generate` tells none; leave it out")
        # A failed batch is retried, so tokens that are already recorded may arrive again.
        if progress.latest and progress.answer_tokens > len(self._log_probs):
            self._log_probs.append(progress.latest)
        text, stops = progress.text, () if self.request.sample.choices else self.request.stop
        used = progress.prompt_tokens, progress.answer_tokens
        self.usage = dict(prompt_tokens=used[0], completion_tokens=used[1], total_tokens=sum(used))
        is_last = progress.has_ended or progress.answer_tokens >= self.request.max_tokens
        if self.request.may_reason and not is_last:
            return self.is_wanted
        ends = [text.index(stop) for stop in stops if stop in text]
        if ends or is_last:
            text = text[: min(ends, default=None)]
            self.finish_reason = 'stop' if ends or progress.has_ended else 'length'
        else:  # U+FFFD stands for half a character
            text = _without_a_start_of([*stops, *_TIDIED], text.rstrip('\ufffd').rstrip())
        # SentencePiece garbles the whole run of bytes that ends in half a character.
        if text.endswith('\ufffd') and self.sent.startswith(text.rstrip('\ufffd')):
            text = self.sent + text[len(self.sent) :]
        if text.startswith(self.sent) and (piece := text.removeprefix(self.sent)):
            self.sent = text
            self._tell((piece, len(self._log_probs)))
        self.text = text
        if self.finish_reason:
            self._tell(None)
        return self.is_wanted and not self.finish_reason

    def fail(self, error: Exception) -> None:
        self.error = as_api_error(error)
        self._tell(self.error)

    def continue_with(self, work: Callable[[], Awaitable]) -> None:
        """Runs `work` on the request's event loop until the job is withdrawn. It is thread-safe."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self.fail(error)

        def start() -> None:
            self._task = asyncio.create_task(run()) if self.is_wanted else None

        self._loop.call_soon_threadsafe(start)

    def withdraw(self) -> None:
        self.is_wanted = False
        if self._task:
            self._task.cancel()

    def _tell(self, news: _News) -> None:
        if self.is_wanted:
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)


def as_api_error(error: Exception) -> ApiError:
    """Converts an exception to an error that is safe to show a client, and logs the details."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, EngineError):  # the engine's URL and message are not for clients
        _log.error('%s', error)
        message = f"the LLM's engine {error.fault}; try again later"
        return ApiError(503, message, 'engine_unavailable')
    if isinstance(error, UserError):
        return ApiError(400, str(error))
    _log.error('A request failed', exc_info=error)
    return ApiError(500, "the model failed on this request; see the server's log")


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
    def submitted(self, request: ParsedRequest) -> Iterator[Job]:
        """Queues a request. Leaving the context withdraws it, or stops its decoding."""
        job = Job(request)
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

    async def run_alone(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the model's thread, between two batches, unless cancelled before."""
        return await asyncio.wrap_future(self._thread.submit(work))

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
            _batch_of([job.request for job in jobs]),
            mode='predict',
            max_new_tokens=max(job.request.max_tokens for job in jobs),
            listener=lambda row, progress: jobs[row].hear(progress),
        )


class EngineBatcher(Batcher):
    """The batcher for a `RemoteLLM`. Only embedding is batched; each request decodes separately."""

    def _run_model(self, jobs: Sequence[Job]) -> None:
        llm, batch = self.model.llm, _batch_of([job.request for job in jobs])
        longest = max(job.request.max_tokens for job in jobs)
        prompts = llm.embed_prompts(batch, self.model.embed_frames(batch), longest)
        for job, prompt in zip(jobs, prompts, strict=True):
            job.continue_with(partial(self._ask_engine, job, prompt))

    async def _ask_engine(self, job: Job, prompt: torch.Tensor) -> None:
        sample, max_tokens = job.request.sample, job.request.max_tokens
        await self.model.llm.answer(sample, prompt, max_tokens, lambda _, news: job.hear(news))


def _without_a_start_of(strings: Sequence[str], text: str) -> str:
    begun = (n for each in strings for n in range(len(each)) if text.endswith(each[:n]))
    return text[: len(text) - max(begun, default=0)]


def _batch_of(requests: Sequence[ParsedRequest]) -> Sequence[Sample]:
    samples = [request.sample for request in requests]
    prepared = [request.prepared for request in requests if request.prepared]
    return PreparedBatch.join(prepared).select(samples) if prepared else samples

"""The API's routes, and what `/metrics` tells Prometheus."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hopmm.errors import import_extra
from hopmm.serving.batching import Batcher, Job
from hopmm.serving.protocol import ApiError, ChatRequest, Completion
from hopmm.serving.reading import RequestReader

prometheus = import_extra('prometheus_client', 'serve', 'hopmm serve')

_CLIENT_LEFT = 499  # as nginx counts it
_UPLOAD_SECONDS = 60
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)


def create_api(
    batcher: Batcher,
    reader: RequestReader,
    name: str,
    api_key: str | None,
    checkpoint: str | None,
    about: dict,
) -> FastAPI:
    app = FastAPI(title='hopmm', openapi_url=None)  # its pages would load scripts from the internet
    card = {'id': name, 'object': 'model', 'created': int(time.time()), 'owned_by': 'hopmm'}
    card |= {'checkpoint': checkpoint, **about}
    metrics = _Metrics(batcher)

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get('authorization', '').partition(' ')
        if api_key and not (scheme.lower() == 'bearer' and is_the_key(key, api_key)):
            raise ApiError(401, 'send the API key as Authorization: Bearer KEY', 'invalid_api_key')

    @app.get('/health')
    async def health() -> dict:
        return {'status': 'ok', 'requests': batcher.taken_slots}

    @app.get('/metrics', dependencies=[Depends(check_key)])
    async def report_metrics() -> Response:
        text, kind = metrics.as_text()
        return Response(text, media_type=kind)

    @app.get('/v1/models', dependencies=[Depends(check_key)])
    async def list_models() -> dict:
        return {'object': 'list', 'data': [card]}

    @app.get('/v1/models/{model:path}', dependencies=[Depends(check_key)])
    async def describe_model(model: str) -> dict:
        if model != name:
            raise ApiError(404, f'this server has the model {name}', 'model_not_found')
        return card

    @app.post('/v1/chat/completions')
    async def complete(request: Request) -> Response:
        with ExitStack() as held:
            visit = held.enter_context(metrics.counting())
            await check_key(request)
            held.enter_context(batcher.slot())
            body = await read_body(request, batcher.limits.max_body_mb)
            chat, parsed = await run_in_threadpool(reader.read, body)
            del body
            job = visit.job = held.enter_context(batcher.submitted(parsed))
            pieces, completion = job.pieces(), Completion(name, checkpoint)
            if not chat.stream:
                await unless_the_client_leaves(request, _joined(pieces))
                ending = str(job.finish_reason), job.usage, job.take_log_probs()
                return JSONResponse(completion.whole(job.text, *ending))
            # The status goes out with the first piece, so that a refusal still gets its 4xx.
            first = await unless_the_client_leaves(request, anext(pieces, ''))
            events = _events(_chunks(chat, job, first, pieces, completion))
            return HoldingStream(events, 'text/event-stream', held.pop_all())

    @app.exception_handler(ApiError)
    async def report(_: Request, error: ApiError) -> Response:
        retry = {'Retry-After': '1'} if error.status == 429 else None
        return Response(json.dumps(error.body), error.status, retry, 'application/json')

    @app.exception_handler(HTTPException)
    async def report_route(request: Request, error: HTTPException) -> Response:
        return await report(request, ApiError(error.status_code, error.detail))

    @app.exception_handler(ClientDisconnect)
    async def forget(*_: Any) -> Response:
        return Response(status_code=_CLIENT_LEFT)

    return app


def is_the_key(given: str, api_key: str) -> bool:
    return secrets.compare_digest(*(key.encode('utf-8', 'replace') for key in (given, api_key)))


class HoldingStream(StreamingResponse):
    """A stream that releases the request's resources when it ends or the client disconnects."""

    def __init__(self, content: Any, media_type: str, held: ExitStack) -> None:
        super().__init__(content, media_type=media_type)
        self.held = held

    async def __call__(self, *args: Any) -> None:
        with self.held:
            await super().__call__(*args)


async def _events(chunks: AsyncIterator[dict]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f'data: {json.dumps(chunk)}\n\n'
    except ApiError as error:
        yield f'data: {json.dumps(error.body)}\n\n'
    yield 'data: [DONE]\n\n'


@dataclass
class _Visit:
    job: Job | None = None
    """Set once the request has been parsed."""


class _Metrics:
    def __init__(self, batcher: Batcher) -> None:
        self._registry = prometheus.CollectorRegistry()  # the global one would mix two apps
        prometheus.ProcessCollector(registry=self._registry)
        own = dict(namespace='hopmm', registry=self._registry)
        counter, histogram = prometheus.Counter, prometheus.Histogram
        self._requests = counter('requests', 'Chat requests, by how they ended', ['status'], **own)
        self._prompt_tokens = counter('prompt_tokens', 'Of the answered requests', **own)
        self._completion_tokens = counter('completion_tokens', 'Of the answered requests', **own)
        self._seconds = histogram(
            'request_seconds', "From a request's arrival to its last token", buckets=_SECONDS, **own
        )
        self._first_token = histogram(
            'time_to_first_token_seconds', "From a request's arrival", buckets=_SECONDS, **own
        )
        in_progress = prometheus.Gauge('requests_in_progress', 'Those that wait or run', **own)
        in_progress.set_function(lambda: batcher.taken_slots)

    def as_text(self) -> tuple[bytes, str]:
        """Returns the metrics in Prometheus's text format, and their content type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST

    @contextmanager
    def counting(self) -> Iterator[_Visit]:
        """Records one request. A failure in mid-stream counts under its error, not as 200."""
        visit, start, status = _Visit(), monotonic(), 500
        try:
            yield visit
            status = self._count_answer(visit.job, start) if visit.job else status
        except ApiError as error:
            status = error.status
            raise
        except ClientDisconnect:
            status = _CLIENT_LEFT
            raise
        finally:
            self._requests.labels(status).inc()

    def _count_answer(self, job: Job, start: float) -> int:
        if not job.finish_reason:
            return job.error.status if job.error else _CLIENT_LEFT
        self._prompt_tokens.inc(job.usage['prompt_tokens'])
        self._completion_tokens.inc(job.usage['completion_tokens'])
        self._first_token.observe(job.first_token_time - start)
        self._seconds.observe(monotonic() - start)
        return 200


async def _chunks(
    chat: ChatRequest, job: Job, first: str, pieces: AsyncIterator[str], completion: Completion
) -> AsyncIterator[dict]:
    yield completion.chunk(None, job.take_log_probs(), role='assistant', content=first)
    async for piece in pieces:
        yield completion.chunk(None, job.take_log_probs(), content=piece)
    if job.sent != job.text:
        raise ApiError(500, 'the model has changed text that was already sent; ask without stream')
    yield completion.chunk(job.finish_reason, job.take_log_probs())
    if chat.stream_options and chat.stream_options.include_usage:
        yield completion.usage_chunk(job.usage)


async def read_body(request: Request, max_mb: int, kind: str = 'application/json') -> bytes:
    # Browsers let any web page post a form or plain text here without a CORS preflight.
    if request.headers.get('content-type', '').partition(';')[0].strip() != kind:
        raise ApiError(415, f'send the header Content-Type: {kind}')

    def check_size(size: int) -> None:
        if size > max_mb * 1e6:
            raise ApiError(413, f'the body is over the limit of {max_mb} MB', 'request_too_large')

    async def read() -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            check_size(len(body))
        return bytes(body)

    check_size(int(request.headers.get('content-length', 0)))
    try:
        return await asyncio.wait_for(read(), _UPLOAD_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(408, f'the body did not arrive within {_UPLOAD_SECONDS} s') from None


async def _joined(pieces: AsyncIterator[str]) -> str:
    return ''.join([piece async for piece in pieces])


async def unless_the_client_leaves(request: Request, answer: Any) -> Any:
    # Once the body is read, the only message left to receive is that the client has gone.
    answered, left = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        done, _ = await asyncio.wait([answered, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        answered.cancel()
        left.cancel()
    if answered not in done:
        raise ClientDisconnect
    return answered.result()

"""A client for vLLM's completions API. Cancelling a call also cancels the request in vLLM."""

import asyncio
import io
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopmm.errors import EngineError, UserError, first_line, import_extra
from hopmm.structures import Sampling
from hopmm.utils.limits import ENGINE_TIMEOUT
from hopmm.utils.urls import checked_url, read_key

API_KEY = 'HOPMM_ENGINE_API_KEY'
# vLLM takes whatever a request leaves out from the model's generation_config.json.
_GREEDY = dict(temperature=0, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
_LONGEST_EVENT = 2**24  # bytes; one event may hold a whole answer's log-probabilities


class Token(NamedTuple):
    id: int
    log_prob: float
    others: dict[int, float]
    """The log-probabilities that were asked for, by token id."""


class EngineClient:
    """Sends prompt embeddings to a vLLM server.

    The client keeps no connection open, so it works from any thread and event loop.

    Args:
        url: The server's URL, with or without `/v1`.
        timeout: How many seconds to wait for each token, including the first.
    """

    def __init__(self, url: str, timeout: float | None = None) -> None:
        self.url = checked_url(url, 'engine', API_KEY).removesuffix('/v1')
        self.timeout = ENGINE_TIMEOUT if timeout is None else timeout
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise UserError(f'--engine-timeout must be a number above 0, not {timeout!r}')
        self._aiohttp, self._anyio, self._base64 = (
            import_extra(name, 'engine', '--engine-url')
            for name in ('aiohttp', 'anyio', 'pybase64')
        )
        self._headers = {'Content-Type': 'application/json'}
        if key := read_key(API_KEY):
            self._headers['Authorization'] = f'Bearer {key}'
        self._model: str | None = None

    @classmethod
    def at(cls, url: str | None, timeout: float | None = None) -> 'EngineClient | None':
        if url is None and timeout is not None:
            raise UserError('--engine-timeout goes with --engine-url')
        return None if url is None else cls(url, timeout)

    def run(self, *calls: Any) -> list[Any]:
        """Runs coroutines concurrently, on a new thread since a notebook's already has a loop."""

        async def gather() -> list[Any]:
            tasks = list(map(asyncio.ensure_future, calls))
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        with self._anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(gather)

    async def connect(self) -> int | None:
        """Fetches the name of the engine's model, and returns its maximum sequence length."""
        async with self._request('models') as response:
            card = json.loads(await self._in_time(response.read()))['data'][0]
            self._model = card['id']
            return card.get('max_model_len')

    def generate(
        self,
        prompt: Tensor,
        max_tokens: int,
        stop_ids: Collection[int],
        sampling: Sampling | None,
        top_logprobs: int,
    ) -> AsyncGenerator[Token, None]:
        """Streams the answer to `(T, D)` CPU embeddings. The last token may be a stop token."""
        options = dict(max_tokens=max_tokens, stop_token_ids=list(stop_ids), logprobs=top_logprobs)
        return self._complete(prompt, options | (asdict(sampling) if sampling else {}))

    async def next_log_probs(self, prompt: Tensor, ids: Sequence[int]) -> list[float]:
        """Returns the log-probability of each of `ids` as the token after the prompt.

        vLLM gives no log-probabilities within a prompt of embeddings.
        """
        options = dict(max_tokens=1, logprobs=0, logprob_token_ids=list(ids))
        async with aclosing(self._complete(prompt, options)) as tokens:
            found = [token.others async for token in tokens]
        if not found or set(ids) - found[0].keys():
            raise EngineError(self.url, 'ignores logprob_token_ids', 'upgrade vLLM')
        return [found[0][token] for token in ids]

    async def _complete(self, prompt: Tensor, options: dict) -> AsyncGenerator[Token, None]:
        as_ids = dict(return_token_ids=True, return_tokens_as_token_ids=True)
        fields = {'model': self._model, 'stream': True, **as_ids, **_GREEDY, **options}
        body = await asyncio.to_thread(self._body, prompt, fields)
        async with self._request('completions', body) as response:
            while line := await self._in_time(response.content.readline()):
                if line.strip() == b'data: [DONE]':
                    return
                if line.startswith(b'data:'):
                    event = json.loads(line.removeprefix(b'data:'))
                    if 'error' in event:
                        raise EngineError(self.url, 'failed', _message_of(event))
                    for token in _tokens_of(event):
                        yield token
        raise EngineError(self.url, 'broke off its answer')

    def _body(self, prompt: Tensor, fields: dict) -> io.BytesIO:
        saved = io.BytesIO()
        torch.save(prompt.clone(), saved)  # a view would bring its whole batch along
        # Put together by hand, since json would scan these megabytes for characters to escape.
        embeddings = self._base64.b64encode(saved.getbuffer())
        prefix = json.dumps(fields).encode().removesuffix(b'}') + b', "prompt_embeds": "'
        return io.BytesIO(b''.join([prefix, embeddings, b'"}']))

    @asynccontextmanager
    async def _request(self, route: str, body: io.BytesIO | None = None) -> AsyncIterator[Any]:
        """Sends a request. Any failure, even while the caller reads, becomes an `EngineError`."""
        method, url = 'GET' if body is None else 'POST', f'{self.url}/v1/{route}'
        try:
            async with self._aiohttp.ClientSession(
                read_bufsize=_LONGEST_EVENT, timeout=self._aiohttp.ClientTimeout()
            ) as session:
                options = dict(data=body, headers=self._headers, allow_redirects=False)
                async with await self._in_time(session.request(method, url, **options)) as response:
                    if response.status != 200:
                        raise await self._refusal(response)
                    yield response
        except asyncio.TimeoutError:
            fault = f'gave no answer within {self.timeout:g} s'
            raise EngineError(
                self.url, fault, 'if it is only busy, raise --engine-timeout'
            ) from None
        except self._aiohttp.ClientPayloadError:
            raise EngineError(self.url, 'broke off its answer') from None
        except (self._aiohttp.ClientError, OSError) as error:
            raise EngineError(self.url, 'cannot be reached', first_line(error)) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise EngineError(
                self.url, 'does not answer as vLLM does', repr(error)[:200]
            ) from error

    async def _refusal(self, response: Any) -> EngineError:
        text = await self._in_time(response.text(errors='replace'))
        if response.status == 401:
            text = f'set {API_KEY} to its key'
        elif response.content_type == 'application/json':
            text = _message_of(json.loads(text))
        return EngineError(self.url, f'answers with status {response.status}', text)

    async def _in_time(self, step: Any) -> Any:
        return await asyncio.wait_for(step, self.timeout)


def _tokens_of(event: dict) -> list[Token]:
    """Parses a streamed event, which holds several tokens if the client reads slowly."""
    return [
        Token(token, float(log_prob), {_id_of(name): float(p) for name, p in others.items()})
        for choice in event['choices']
        if choice['token_ids']
        for token, log_prob, others in zip(
            choice['token_ids'],
            choice['logprobs']['token_logprobs'],
            choice['logprobs']['top_logprobs'],
            strict=True,
        )
    ]


def _id_of(name: str) -> int:
    return int(name.removeprefix('token_id:'))


def _message_of(body: dict) -> str:
    error = body.get('error', body)
    return str(error.get('message', error) if isinstance(error, dict) else error)

"""An LLM behind an OpenAI-compatible endpoint, which marks answers against their references."""

import os
from collections.abc import Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from platformdirs import user_cache_path
from tqdm import tqdm

from hopmm.errors import UserError, require_positive_int
from hopmm.evaluation.judge_cache import MarkCache, open_marks
from hopmm.evaluation.judge_prompt import REMINDER, judge_prompt, parse_mark
from hopmm.readers import Record
from hopmm.utils.extras import import_extra
from hopmm.utils.urls import checked_url, read_key

API_KEY = 'HOPMM_JUDGE_API_KEY'
PASS_MARK = 50
"""The lowest mark that the report shows as correct. No score depends on it."""
WORKERS = 8

_ASKS = 3
_CUT_SHORT = ('length', 'content_filter')
_OPENAI = ('https://api.openai.com/', 'https://api.openai.com:443/')
_PLAIN_HEADERS = (
    *('host', 'accept', 'accept-encoding', 'content-type', 'content-length', 'user-agent'),
    'x-stainless-raw-response',  # the openai client reads this one back
)
_RETRIES = 5
_SHORTEST_KEY = 6
_TIMEOUT_SECONDS = 120


class Marks(NamedTuple):
    values: list[float]
    """From 0 to 100, for each answer."""
    model: str
    url: str

    @property
    def note(self) -> str:
        return f'the judge is {self.model} at {self.url}'

    @property
    def details(self) -> dict[str, Any]:
        return {'judge': {'model': self.model, 'urls': [self.url]}}


class LLMJudge:
    """An LLM that marks answers from 0 to 100. Marks are cached, so none is requested twice.

    The key is `$OPENAI_API_KEY` for `https://api.openai.com`, and `$HOPMM_JUDGE_API_KEY` for any
    other address.

    Args:
        url: The base URL of an OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`.
        model: The name of the model at that API. Marks are cached by URL and name.
        workers: The number of concurrent requests.
        cache: The folder for the cached marks. By default it is the user's cache folder.
    """

    def __init__(
        self, url: str, model: str, workers: int = WORKERS, cache: str | os.PathLike | None = None
    ) -> None:
        if not (url and model):
            raise UserError(
                'a judge needs both --judge-url and --judge-model, or judge_url and judge_model'
            )
        require_positive_int('judge_workers', workers)
        self.url, self.model, self.workers = checked_url(url, 'judge', API_KEY), str(model), workers
        self._openai = import_extra('openai', 'judge', 'an LLM judge')
        self.cache = Path(cache or user_cache_path('hopmm')).expanduser()
        is_openai = f'{self.url.lower()}/'.startswith(_OPENAI)
        self._key_variable = 'OPENAI_API_KEY' if is_openai else API_KEY
        self._key = read_key(self._key_variable)
        hooks = {'request': [] if is_openai else [self._keep_plain_headers]}
        self._client = self._openai.OpenAI(
            base_url=self.url,
            api_key=self._key or 'none',
            max_retries=_RETRIES,
            timeout=_TIMEOUT_SECONDS,
            http_client=self._openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )
        self._sampling: dict[str, float] = {'temperature': 0}

    def check_access(self) -> None:
        """Checks that the judge is reachable and returns marks, before a long run starts.

        Listing the models is free. One trial mark is requested, once for each URL and model.
        """
        try:
            self._client.with_options(max_retries=1).models.with_raw_response.list()
        except (self._openai.APIConnectionError, self._openai.AuthenticationError) as error:
            raise UserError(self._describe(error)) from None
        except self._openai.APIStatusError:
            pass  # not every endpoint lists its models
        with open_marks(self.cache, self.url, self.model) as cache:
            if cache.get(key := f'A trial at {self.url}') is None:
                cache.put(key, self._ask(judge_prompt('Is the light red?', ['Yes.'], 'It is red.')))

    def mark(
        self, records: Sequence[Record], answers: Sequence[str | None], with_question: bool = True
    ) -> Marks:
        """Marks each answer. None gets 0 without a request, and any error names its row."""
        prompts = {
            row: judge_prompt(record.question if with_question else None, record.references, answer)
            for row, (record, answer) in enumerate(zip(records, answers, strict=True))
            if answer is not None
        }
        with open_marks(self.cache, self.url, self.model) as cache:
            lacking: dict[str, Record] = {}
            for row, prompt in prompts.items():
                if cache.get(prompt) is None:
                    lacking.setdefault(prompt, records[row])
            if lacking:
                self._ask_all(lacking, cache)
            marks = {row: cache.get(prompt) for row, prompt in prompts.items()}
        return Marks([marks.get(row) or 0.0 for row in range(len(records))], self.model, self.url)

    def _keep_plain_headers(self, request: Any) -> None:
        """Drops what the client takes from `$OPENAI_*`: organisation, project, keys and headers."""
        for name in set(request.headers).difference(_PLAIN_HEADERS):
            del request.headers[name]
        if self._key:
            request.headers['Authorization'] = f'Bearer {self._key}'

    def _ask_all(self, prompts: Mapping[str, Record], cache: MarkCache) -> None:
        """Requests marks in parallel. A failure stops new requests; running ones are saved."""
        failures: list[str] = []
        stopped = Event()

        def ask(prompt: str) -> tuple[str, float | None]:
            try:
                return prompt, None if stopped.is_set() else self._ask(prompt)
            except UserError as error:
                stopped.set()
                failures.append(f'{prompts[prompt].origin} (id {prompts[prompt].id}): {error}')
                return prompt, None

        # Unlike an executor's, this pool's threads are daemons, so Ctrl-C waits for no request.
        with (
            ThreadPool(min(self.workers, len(prompts))) as pool,
            tqdm(total=len(prompts), desc='Judging', unit='answer', disable=None) as progress,
        ):
            for prompt, value in pool.imap_unordered(ask, prompts):
                if value is not None:
                    cache.put(prompt, value)
                    progress.update()
        if failures:
            raise UserError(f'{failures[0]}; the marks so far are kept')

    def _ask(self, prompt: str) -> float:
        for attempt in range(_ASKS):
            # At temperature 0, the same prompt would get the same reply.
            reply, is_whole = self._complete(prompt + REMINDER * attempt)
            if is_whole and (value := parse_mark(reply)) is not None:
                return value
        last = 'reply was' if is_whole else 'reply was cut short or no chat completion:'
        raise UserError(
            f'the judge {self.model} gave no mark from 0 to 100 in {_ASKS} tries; '
            f'its last {last} {self._without_key(reply)!r:.200}'
        )

    def _complete(self, prompt: str) -> tuple[str, bool]:
        """Returns the reply and whether it is complete, since a truncated 100 would read as 10."""
        sampling = self._sampling
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.model, messages=[{'role': 'user', 'content': prompt}], **sampling
            )
        except self._openai.APIError as error:
            if sampling and error.param == 'temperature':  # reasoning models refuse a temperature
                self._sampling = {}
                return self._complete(prompt)
            raise UserError(self._describe(error)) from None
        try:
            choice = response.parse().choices[0]
            return str(choice.message.content or ''), choice.finish_reason not in _CUT_SHORT
        except (AttributeError, LookupError, TypeError, ValueError):
            return response.text, False

    def _describe(self, error: Any) -> str:
        cause = self._without_key(' '.join(str(error.__cause__ or error).split()))
        if isinstance(error, self._openai.APIConnectionError):
            return f'cannot reach the judge at {self.url} ({cause:.200})'
        remedy = {
            **dict.fromkeys(
                range(300, 400), '; no redirect is followed, so give the final address'
            ),
            401: f'; set {self._key_variable}',
            404: "; check the model's name, and that the address ends as its API's does, as in /v1",
            429: '; try fewer --judge-workers',
        }.get(error.status_code, '')
        body = self._without_key(' '.join(error.response.text.split()))
        return f'the judge at {self.url} answered {error.status_code} ({body:.200}){remedy}'

    def _without_key(self, text: str) -> str:
        is_secret = len(self._key) >= _SHORTEST_KEY  # and not a placeholder, such as 1 or none
        return text.replace(self._key, f'${self._key_variable}') if is_secret else text


def optional_judge(
    judge_url: str | None = None,
    judge_model: str | None = None,
    judge_workers: int = WORKERS,
    judge_cache: str | None = None,
) -> LLMJudge | None:
    """The judge that the flags or a `QAMetric`'s keys name, if they name one."""
    if not judge_url and not judge_model:
        return None
    return LLMJudge(judge_url or '', judge_model or '', judge_workers, judge_cache)

"""OpenAI's chat schemas: what a request may hold, and how answers and errors are written."""

import secrets
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from hopmm.readers.frame_labels import split_off_labels, texts_around_media
from hopmm.structures import Sampling, TokenLogProb
from hopmm.utils.limits import MAX_CHARACTERS, MAX_CHOICES

MAX_JSON_VALUES = 250_000
"""The limit for one body. Parsing holds the GIL, so millions of values would stall all requests."""

_Parsed = TypeVar('_Parsed', bound=BaseModel)
_LogProbs = Sequence[TokenLogProb] | None
_EMPTY: tuple[object, ...] = (None, '', [], {})
_OFF = (*_EMPTY, False)
_FULL_DETAIL = {'detail': (None, '', 'auto', 'high', 'original')}
_CACHE_HINTS = ('cache_control', 'prompt_cache_breakpoint')
_COLDEST = 1e-5  # below it a temperature counts as 0, as in vLLM
_LEAST_LOG_PROB = -9999.0  # OpenAI's, since JSON has no infinity
_UNSUPPORTED = 'this server does not support it; leave it out'


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: 'authentication_error', 429: 'rate_limit_error'}
        kind = kinds.get(status, 'server_error' if status >= 500 else 'invalid_request_error')
        self.body = {'error': {'message': message, 'type': kind, 'param': param, 'code': code}}


def _refuse(value: Any) -> None:
    if value:
        raise PydanticCustomError('unsupported', _UNSUPPORTED)


_Unsupported = Annotated[None, BeforeValidator(_refuse)]


class _Form(BaseModel, extra='forbid'):
    """Refuses a field that it does not know, since the answer might have depended on it."""

    harmless: ClassVar[tuple[str, ...]] = ()
    """Fields that are ignored, whatever they hold."""
    neutral: ClassVar[dict[str, tuple]] = {}
    """For each unsupported field, the values that have no effect. By default, the empty values."""

    @model_validator(mode='before')
    @classmethod
    def _drop_harmless_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        return {
            key: value
            for key, value in given.items()
            if key in known or not (key in cls.harmless or value in cls.neutral.get(key, _EMPTY))
        }


class TextPart(_Form):
    harmless = _CACHE_HINTS

    type: Literal['text']
    text: str


class ImageUrl(_Form):
    harmless = ('format',)
    neutral = _FULL_DETAIL

    url: str


_Url = Annotated[ImageUrl, BeforeValidator(lambda v: {'url': v} if isinstance(v, str) else v)]


class ImagePart(_Form):
    harmless = (*_CACHE_HINTS, 'uuid')
    neutral = _FULL_DETAIL

    type: Literal['image_url']
    image_url: _Url


class VideoPart(_Form):
    harmless = ImagePart.harmless
    neutral = _FULL_DETAIL

    type: Literal['video_url']
    video_url: _Url


class Message(_Form):
    harmless = (*_CACHE_HINTS, 'name', 'id', 'annotations', 'reasoning', 'reasoning_content')

    role: Literal['system', 'developer', 'user', 'assistant']
    content: Annotated[
        list[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator='type')]],
        Field(fail_fast=True),
        BeforeValidator(lambda v: [{'type': 'text', 'text': v}] if isinstance(v, str) else v),
    ]

    def labels_and_text(self) -> tuple[list[str], str]:
        """Returns a label for each image or video, which may be empty, and the remaining text."""
        texts = texts_around_media(
            p.text if isinstance(p, TextPart) else None for p in self.content
        )
        if self.role == 'assistant':
            return [''] * (len(texts) - 1), ''.join(texts)
        return split_off_labels(texts)


class StreamOptions(BaseModel):
    include_usage: bool = False


class StructuredOutputs(_Form):
    """vLLM's `structured_outputs`, of which only `choice` is supported."""

    choice: list[str] | None = Field(None, min_length=2, max_length=MAX_CHOICES, fail_fast=True)


class ChatRequest(_Form):
    harmless = (
        *('model', 'user', 'metadata', 'store', 'service_tier', 'safety_identifier', 'prediction'),
        *('prompt_cache_key', 'prompt_cache_options', 'prompt_cache_retention'),
        'parallel_tool_calls',
    )
    neutral: ClassVar[dict[str, tuple]] = {
        **dict.fromkeys(('tool_choice', 'function_call'), (None, 'none', 'auto')),
        'modalities': (None, ['text']),
        **dict.fromkeys(('frequency_penalty', 'presence_penalty'), (None, 0)),
        'verbosity': (None, 'medium'),
        'web_search_options': (None,),
        # vLLM's and transformers' own, at their defaults
        **dict.fromkeys(('echo', 'ignore_eos', 'min_tokens', 'use_beam_search'), _OFF),
        **dict.fromkeys(
            ('repetition_penalty', 'length_penalty', 'best_of', 'num_beams'), (None, 1)
        ),
        **dict.fromkeys(('add_generation_prompt', 'skip_special_tokens'), (None, True)),
    }

    messages: list[Message] = Field(min_length=1, max_length=1000, fail_fast=True)
    max_tokens: StrictInt | None = Field(None, ge=1)
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=200)]],
        BeforeValidator(lambda v: [v] if isinstance(v, str) else v or []),
    ] = Field([], max_length=4)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    do_sample: Literal[False] | None = None
    reasoning_effort: Literal['none', 'minimal'] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    structured_outputs: StructuredOutputs | None = None
    fields: dict[str, Any] | None = None
    """An extension of hopmm's: the values that a table's other columns would hold."""
    cameras: list[Annotated[str, Field(max_length=200)]] | None = None
    times: list[Annotated[float, Field(strict=True, allow_inf_nan=False)]] | None = None
    """`cameras` and `times` are extensions too, with one entry for each image or video."""

    # Refused, since an answer without them would not be what was asked for.
    n: Literal[1] | None = None
    response_format: dict[Literal['type'], Literal['text']] | None = None
    logit_bias: _Unsupported = None
    tools: _Unsupported = None
    functions: _Unsupported = None

    def sampling(self) -> Sampling | None:
        """Returns the sampling, or None for greedy decoding. A seed is always set, for retries."""
        temperature = self.temperature
        if temperature is None:
            temperature = 0 if self.top_p is None else 1
        if temperature < _COLDEST or self.top_p == 0 or self.do_sample is False:
            return None
        seed = secrets.randbits(63) if self.seed in (None, -1) else self.seed % 2**63
        top_k = max(self.top_k or 0, 0)
        return Sampling(temperature, self.top_p or 1, top_k, self.min_p or 0, seed)


def parse_body(form: type[_Parsed], body: bytes) -> _Parsed:
    if sum(map(body.count, b',[{')) > MAX_JSON_VALUES:  # base64 has none of these
        message = (
            f'the body is over the limit of {MAX_JSON_VALUES:,} JSON values; for the text and '
            f'for "fields", the limit is {MAX_CHARACTERS} characters'
        )
        raise ApiError(400, message, 'too_many_values')
    try:
        return form.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        where = '.'.join(map(str, fault['loc']))[:200]
        cause = fault['msg']
        if fault['type'] == 'extra_forbidden':
            cause = _UNSUPPORTED
            if 'image' in str(fault['loc'][-1]) or 'video' in str(fault['loc'][-1]):
                cause += ', and send it as an image_url or video_url part of a message'
        message = f'{where or "the body"}: {cause:.300}'
        raise ApiError(400, message, param=where or None) from None


class Completion:
    """Writes one request's answer, whole or in chunks."""

    def __init__(self, model: str, checkpoint: str | None) -> None:
        self.head = dict(id=f'chatcmpl-{uuid.uuid4().hex}', created=int(time.time()), model=model)
        self.head['system_fingerprint'] = checkpoint

    def whole(
        self, text: str, finish_reason: str, usage: dict, log_probs: _LogProbs = None
    ) -> dict:
        message = {'role': 'assistant', 'content': text}
        choice = _choice(finish_reason, log_probs, message=message)
        return {**self.head, 'object': 'chat.completion', 'choices': [choice], 'usage': usage}

    def chunk(
        self, finish_reason: str | None = None, log_probs: _LogProbs = None, **delta: str
    ) -> dict:
        choice = _choice(finish_reason, log_probs, delta=delta)
        return {**self.head, 'object': 'chat.completion.chunk', 'choices': [choice]}

    def usage_chunk(self, usage: dict) -> dict:
        return {**self.chunk(), 'choices': [], 'usage': usage}


def _choice(finish_reason: str | None, log_probs: _LogProbs, **content: dict) -> dict:
    choice: dict[str, Any] = {'index': 0, **content, 'finish_reason': finish_reason}
    if log_probs is not None:
        tokens = [
            {**_token(each.text, each.log_prob), 'top_logprobs': [_token(*t) for t in each.top]}
            for each in log_probs
        ]
        choice['logprobs'] = {'content': tokens}
    return choice


def _token(text: str, log_prob: float) -> dict:
    content = None if '\ufffd' in text else list(text.encode())  # None for a part of a character
    return {'token': text, 'logprob': max(log_prob, _LEAST_LOG_PROB), 'bytes': content}

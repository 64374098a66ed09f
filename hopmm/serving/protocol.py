"""OpenAI's forms: what a request may hold, and how answers and errors are written."""

import time
import uuid
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from hopmm.limits import MAX_CHARACTERS

MAX_JSON_VALUES = 250_000
"""Of a body. Parsing holds the GIL, so millions of values would stall every other request."""

_EMPTY: tuple[object, ...] = (None, '', [], {})
_OFF = (*_EMPTY, False)
_CACHE_HINTS = ('cache_control', 'prompt_cache_breakpoint')
_UNSUPPORTED = 'this server does not support it; leave it out'


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: 'authentication_error', 429: 'rate_limit_error', 500: 'server_error'}
        kind = kinds.get(status, 'invalid_request_error')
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
    """The values with which a field asks for nothing. By default, the empty ones."""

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
    harmless = ('detail', 'format')

    url: str


class ImagePart(_Form):
    harmless = (*_CACHE_HINTS, 'detail', 'uuid')

    type: Literal['image_url']
    image_url: Annotated[
        ImageUrl, BeforeValidator(lambda v: {'url': v} if isinstance(v, str) else v)
    ]


class Message(_Form):
    harmless = (*_CACHE_HINTS, 'name', 'id', 'annotations', 'reasoning', 'reasoning_content')

    role: Literal['system', 'developer', 'user', 'assistant']
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator='type')]],
        Field(fail_fast=True),
        BeforeValidator(lambda v: [{'type': 'text', 'text': v}] if isinstance(v, str) else v),
    ]

    @property
    def text(self) -> str:
        return '\n'.join(part.text for part in self.content if isinstance(part, TextPart))


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(_Form):
    """Decoding is greedy, so `temperature` and its kin are taken and have no effect."""

    harmless = (
        *('temperature', 'top_p', 'top_k', 'min_p', 'seed'),
        *('frequency_penalty', 'presence_penalty'),
        *('model', 'user', 'metadata', 'store', 'service_tier', 'safety_identifier', 'prediction'),
        *('prompt_cache_key', 'prompt_cache_options', 'prompt_cache_retention'),
        'parallel_tool_calls',
    )
    neutral: ClassVar[dict[str, tuple]] = {
        'top_logprobs': _OFF,
        **dict.fromkeys(('tool_choice', 'function_call'), (None, 'none', 'auto')),
        'modalities': (None, ['text']),
        'reasoning_effort': (None, 'none', 'minimal'),
        'verbosity': (None, 'medium'),
        'web_search_options': (None,),
        # vLLM's and transformers' own, at their defaults
        **dict.fromkeys(('echo', 'ignore_eos', 'min_tokens', 'use_beam_search', 'do_sample'), _OFF),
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
    fields: dict[str, Any] | None = None
    """hopmm's own: what a table's other columns would hold."""
    cameras: list[Annotated[str, Field(max_length=200)]] | None = None
    times: list[Annotated[float, Field(strict=True, allow_inf_nan=False)]] | None = None
    """hopmm's own too: one for each image."""

    # Refused, since an answer without them would not be what was asked for.
    n: Literal[1] | None = None
    response_format: dict[Literal['type'], Literal['text']] | None = None
    logprobs: _Unsupported = None
    logit_bias: _Unsupported = None
    tools: _Unsupported = None
    functions: _Unsupported = None

    @classmethod
    def parse(cls, body: bytes) -> 'ChatRequest':
        if sum(map(body.count, b',[{')) > MAX_JSON_VALUES:  # base64 has none of these
            message = (
                f'the body is over the limit of {MAX_JSON_VALUES:,} JSON values; for the text and '
                f'for "fields", the limit is {MAX_CHARACTERS} characters'
            )
            raise ApiError(400, message, 'too_many_values')
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            where = '.'.join(map(str, fault['loc']))[:200]
            cause = fault['msg']
            if fault['type'] == 'extra_forbidden':
                cause = _UNSUPPORTED
                if 'image' in str(fault['loc'][-1]) or 'video' in str(fault['loc'][-1]):
                    cause += ', and send each frame as an image_url part of a message'
            message = f'{where or "the body"}: {cause:.300}'
            raise ApiError(400, message, param=where or None) from None


class Completion:
    """Writes one request's answer, whole or in chunks."""

    def __init__(self, model: str) -> None:
        self.head = dict(id=f'chatcmpl-{uuid.uuid4().hex}', created=int(time.time()), model=model)

    def whole(self, text: str, finish_reason: str, usage: dict) -> dict:
        message = {'role': 'assistant', 'content': text}
        choice = {'index': 0, 'message': message, 'finish_reason': finish_reason}
        return {**self.head, 'object': 'chat.completion', 'choices': [choice], 'usage': usage}

    def chunk(self, finish_reason: str | None = None, **delta: str) -> dict:
        choice = {'index': 0, 'delta': delta, 'finish_reason': finish_reason}
        return {**self.head, 'object': 'chat.completion.chunk', 'choices': [choice]}

    def usage_chunk(self, usage: dict) -> dict:
        return {**self.chunk(), 'choices': [], 'usage': usage}

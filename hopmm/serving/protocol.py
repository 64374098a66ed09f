"""OpenAI's forms: what a request may hold, and how answers and errors are written."""

import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, ValidationError
from pydantic_core import PydanticCustomError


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
        raise PydanticCustomError('unsupported', 'this server does not support it; leave it out')


_Unsupported = Annotated[None, BeforeValidator(_refuse)]


class TextPart(BaseModel):
    type: Literal['text']
    text: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal['image_url']
    image_url: Annotated[
        ImageUrl, BeforeValidator(lambda v: {'url': v} if isinstance(v, str) else v)
    ]


class Message(BaseModel):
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


class ChatRequest(BaseModel):
    """Decoding is greedy, so `temperature` and its kin are taken and have no effect."""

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

    # Refused, since an answer without them would not be what was asked for.
    n: Literal[1] | None = None
    response_format: dict[Literal['type'], Literal['text']] | None = None
    logprobs: _Unsupported = None
    logit_bias: _Unsupported = None
    tools: _Unsupported = None
    functions: _Unsupported = None

    @classmethod
    def parse(cls, body: bytes) -> 'ChatRequest':
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            where = '.'.join(map(str, fault['loc']))[:200]
            message = f'{where or "the body"}: {fault["msg"]:.300}'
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

"""From a client's request to a sample, within the limits."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby
from typing import Any

from hopmm.errors import UserError
from hopmm.models import HoP
from hopmm.readers.choices import as_choices
from hopmm.readers.frame_labels import with_frame_labels
from hopmm.readers.values import as_cameras, as_history, as_text, as_times
from hopmm.serving.limits import Limits
from hopmm.serving.protocol import ApiError, ChatRequest, Message, parse_body
from hopmm.serving.uploads import UploadedClip, UploadedFile, uploads_in
from hopmm.structures import Frame, PreparedBatch, Sample
from hopmm.structures.sample import Prompt
from hopmm.utils.limits import MAX_CHARACTERS

_CHOICE_CHARACTERS = 4000  # choices run in one forward pass, whose attention mask is quadratic


@dataclass(frozen=True)
class ParsedRequest:
    sample: Sample
    max_tokens: int
    stop: Sequence[str] = ()
    prepared: PreparedBatch | None = None
    """The sample as a batch of one."""
    may_reason: bool = False
    """Whether a later token may close a reasoning that all the text so far then belongs to."""


class RequestReader:
    """Turns requests into samples. Only `__init__` runs the model, so `read` never queues."""

    def __init__(self, model: HoP, limits: Limits) -> None:
        self.llm, self.video, self.limits = model.llm, model.video, limits
        self.prepare = model.preparer()
        self.default_tokens = min(model.max_new_tokens, limits.max_tokens)
        prompts = getattr(self.llm, 'prompts', None)
        self.may_reason = bool(getattr(prompts, 'reasoning', ()))
        self.thinks = getattr(prompts, 'thinking', False)
        self.least_frame_tokens = 1
        with suppress(UserError):  # raised by a hint that needs its fields
            visual = model.embed_frames([Sample('?', [Frame.blank()], fields=model.example_fields)])
            grid = (visual.grids or [(1, 1)])[0]
            patches = 1 if model.reducer else grid[0] * grid[1]
            self.least_frame_tokens = 0 if visual.details else patches  # a base counts its own

    def read(self, body: bytes) -> tuple[ChatRequest, ParsedRequest]:
        request = parse_body(ChatRequest, body)
        lengths = filter(None, (request.max_completion_tokens, request.max_tokens))
        wanted = min(lengths, default=self.default_tokens)
        if wanted > self.limits.max_tokens:
            message = f'max_tokens is {wanted}, and the limit is {self.limits.max_tokens}'
            raise ApiError(400, message, 'too_many_tokens', 'max_tokens')
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, 'top_logprobs needs logprobs=true', param='top_logprobs')
        if request.reasoning_effort and self.thinks:
            message = 'reasoning_effort: this model is set to reason in full; leave it out'
            raise ApiError(400, message, param='reasoning_effort')
        try:
            question, history, names = _turns(request.messages)
        except UserError as error:
            raise ApiError(400, str(error), param='messages') from error
        check_fields(request.fields)
        try:
            clip = self.clip_of(uploads_in(request.messages), request.times, request.cameras)
            choices = request.structured_outputs and request.structured_outputs.choice
            outline = Sample(
                question,
                clip.outline(),
                history=history,
                fields=with_frame_labels(request.fields or {}, clip.on_first_frames(names)),
                origin='the request',
                choices=read_choices(choices),
                sampling=request.sampling(),
                top_logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            )
            prompt = self.llm.encode(outline, with_answer=False)
        except UserError as error:
            raise ApiError(400, str(error)) from error
        self._check_length(outline, prompt, 1 if outline.choices else wanted)
        sample = replace(outline, frames=clip.frames())
        request.messages.clear()  # they are megabytes, and the request may wait long
        try:
            prepared = self.prepare([sample])
        except UserError as error:  # a base's processor may refuse a frame's shape
            raise ApiError(400, str(error), 'invalid_image', 'messages') from error
        return request, ParsedRequest(sample, wanted, request.stop, prepared, self.may_reason)

    def clip_of(self, uploads: Iterable[UploadedFile], times: Any, cameras: Any) -> UploadedClip:
        return UploadedClip(uploads, as_times(times), as_cameras(cameras), self.video, self.limits)

    def _check_length(self, outline: Sample, prompt: Prompt, new_tokens: int) -> None:
        """Checks the context length with a lower bound on each frame's tokens.

        The check is exact if all frames have the same token count. The model checks again later.
        """
        lengths = [self.least_frame_tokens] * len(outline.frames)
        try:
            self.llm.check_length(outline, prompt.with_frames(lengths), new_tokens)
        except UserError as error:
            raise ApiError(400, str(error), 'context_length_exceeded', 'messages') from error


def check_fields(fields: dict | str | None) -> None:
    """Limits the size of `fields`, which a hint may put in the prompt. It stops at the limit."""
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode(fields)
    if any(length > MAX_CHARACTERS for length in accumulate(map(len, pieces))):
        message = f'"fields" is too long, and the limit is {MAX_CHARACTERS} characters'
        raise ApiError(400, message, param='fields')


def _turns(messages: Sequence[Message]) -> tuple[str, list[tuple[str, str]], list[str]]:
    """The last question, the turns before it, and each upload's label.

    A system message joins the user's next one.
    """
    texts, labels = [], list[str]()
    for _, side in groupby(messages, lambda message: message.role == 'assistant'):
        names, words = zip(*(message.labels_and_text() for message in side), strict=True)
        labels += chain(*names)
        texts.append('\n'.join(filter(None, words)))
    if messages[0].role == 'assistant' or messages[-1].role == 'assistant':
        raise UserError('messages must start and end with a question, not with the assistant')
    if not all(text.strip() for text in texts[::2]):
        raise UserError("a user's turn is empty or has only images; add a question to it")
    as_text(''.join(labels) + '\n'.join(texts), 'messages')  # bounds the time to tokenize
    history = as_history(list(zip(texts[:-1:2], texts[1::2], strict=True)))
    return as_text(texts[-1], 'the question'), history, labels


def read_choices(given: Any) -> tuple[str, ...]:
    choices = as_choices(given or None)
    if sum(map(len, choices)) > _CHOICE_CHARACTERS:
        raise UserError(f'the choices are over the limit of {_CHOICE_CHARACTERS} characters in all')
    return choices

"""From a client's request to a sample, within the limits."""

import base64
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from PIL import Image

from hopmm.errors import UserError, first_line
from hopmm.limits import MAX_CHARACTERS
from hopmm.media.frame import UnreadFrame
from hopmm.media.images import read_frame
from hopmm.media.loading import with_labels
from hopmm.models import HoP
from hopmm.readers.values import as_cameras, as_history, as_text, as_times
from hopmm.serving.limits import Limits
from hopmm.serving.protocol import ApiError, ChatRequest, ImagePart, Message
from hopmm.structures import Frame, PreparedBatch, Sample
from hopmm.structures.prompt import Prompt

IMAGE_FORMATS = ('JPEG', 'PNG', 'WEBP', 'GIF', 'BMP')  # some of Pillow's others run programs


@dataclass(frozen=True)
class Question:
    sample: Sample
    max_tokens: int
    stop: Sequence[str] = ()
    prepared: PreparedBatch | None = None
    """The sample as a batch of one."""


class RequestReader:
    """Never runs the model once it is made, so it need not wait for a batch to end."""

    def __init__(self, model: HoP, limits: Limits) -> None:
        self.llm, self.limits = model.llm, limits
        self.prepare = model.preparer()
        self.default_tokens = min(model.max_new_tokens, limits.max_tokens)
        self.least_frame_tokens = 1
        with suppress(UserError):  # of a hint that needs its fields
            visual = model.embed_frames([Sample('?', [Frame.blank()], fields=model.example_fields)])
            grid = (visual.grids or [(1, 1)])[0]
            self.least_frame_tokens = 1 if model.reducer or visual.details else grid[0] * grid[1]

    def read(self, body: bytes) -> tuple[ChatRequest, Question]:
        request = ChatRequest.parse(body)
        wanted = request.max_completion_tokens or request.max_tokens or self.default_tokens
        if wanted > self.limits.max_tokens:
            message = f'max_tokens is {wanted}, and the limit is {self.limits.max_tokens}'
            raise ApiError(400, message, 'too_many_tokens', 'max_tokens')
        urls = [
            part.image_url.url
            for message in request.messages
            for part in message.content
            if isinstance(part, ImagePart)
        ]
        self.check_count(len(urls))
        try:
            question, history = _turns(request.messages)
        except UserError as error:
            raise ApiError(400, str(error), param='messages') from error
        _check_fields(request.fields)
        fields = request.fields or {}
        try:
            labels = as_times(request.times), as_cameras(request.cameras)
            blanks = with_labels([UnreadFrame.blank()] * len(urls), *labels)
            outline = Sample(question, blanks, (), history, fields, origin='the request')
            prompt = self.llm.encode(outline, with_answer=False)
        except UserError as error:
            raise ApiError(400, str(error)) from error
        self._check_length(outline, prompt, wanted)
        frames = self.decode([_bytes_of(url, n) for n, url in enumerate(urls, start=1)])
        request.messages.clear()  # they are megabytes, and the request may wait long
        sample = replace(outline, frames=with_labels(frames, *labels))
        try:
            return request, Question(sample, wanted, request.stop, self.prepare([sample]))
        except UserError as error:  # a base's processor may refuse a frame's shape
            raise ApiError(400, str(error), 'invalid_image', 'messages') from error

    def check_count(self, frames: int) -> None:
        if frames > self.limits.max_frames:
            message = f'{frames} images, and the limit is {self.limits.max_frames}'
            raise ApiError(400, message, 'too_many_images', 'messages')

    def decode(self, files: Sequence[bytes]) -> list[Frame]:
        frames, pixels = [], 0
        for number, content in enumerate(files, start=1):
            try:
                image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
                pixels += image.width * image.height  # from the header, before any decoding
                if pixels > (most := self.limits.max_megapixels) * 1e6:
                    raise UserError(f'the images come to over {most} megapixels; scale them down')
                if getattr(image, 'is_animated', False) and image.format != 'MPO':
                    raise UserError('it is animated; send each frame as an image')
                frames.append(read_frame(image))
            except Image.UnidentifiedImageError:
                raise _bad_image(number, f'it is none of {", ".join(IMAGE_FORMATS)}') from None
            except Exception as error:  # Pillow raises whatever its decoders meet
                raise _bad_image(number, first_line(error)) from error
        return frames

    def _check_length(self, outline: Sample, prompt: Prompt, new_tokens: int) -> None:
        """Exact where all frames take as many tokens. Elsewhere the model's own check follows."""
        lengths = [self.least_frame_tokens] * len(outline.frames)
        try:
            self.llm.check_length(outline, prompt.with_frames(lengths), new_tokens)
        except UserError as error:
            raise ApiError(400, str(error), 'context_length_exceeded', 'messages') from error


def _check_fields(fields: dict | None) -> None:
    """A hint may put them into words. They are measured piece by piece, to stop at the limit."""
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode(fields)
    if any(length > MAX_CHARACTERS for length in accumulate(map(len, pieces))):
        message = f'"fields" is too long, and the limit is {MAX_CHARACTERS} characters'
        raise ApiError(400, message, param='fields')


def _turns(messages: Sequence[Message]) -> tuple[str, list[tuple[str, str]]]:
    """The last question and the turns before it. A system message joins the user's next one."""
    sides = groupby(messages, lambda message: message.role == 'assistant')
    texts = ['\n'.join(filter(None, (message.text for message in side))) for _, side in sides]
    if messages[0].role == 'assistant' or messages[-1].role == 'assistant':
        raise UserError('messages must start and end with a question, not with the assistant')
    if not all(text.strip() for text in texts[::2]):
        raise UserError("a user's turn is empty or has only images; add a question to it")
    as_text('\n'.join(texts), 'messages')  # which bounds the time that tokenizing takes
    history = as_history(list(zip(texts[:-1:2], texts[1::2], strict=True)))
    return as_text(texts[-1], 'the question'), history


def _bytes_of(url: str, number: int) -> bytes:
    head, _, content = url.partition(',')
    if not (head.startswith('data:') and head.endswith(';base64')):
        raise _bad_image(number, 'send it as data:image/jpeg;base64,...; no URL or path is opened')
    try:
        return base64.b64decode(content)
    except ValueError as error:
        raise _bad_image(number, 'its base64 is damaged') from error


def _bad_image(number: int, cause: str) -> ApiError:
    return ApiError(400, f'cannot read image {number}: {cause}', 'invalid_image', 'messages')

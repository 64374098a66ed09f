"""The API's and the page's images and videos, within the limits. No path or URL is opened."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from hopmm.errors import UserError, first_line
from hopmm.media import VideoSampling
from hopmm.media.decoding import outline_video
from hopmm.media.footage import check_label_counts
from hopmm.media.frame import UnreadFrame
from hopmm.media.images import read_frame
from hopmm.media.video import count_uploaded_frames, read_uploaded_video
from hopmm.serving.limits import Limits
from hopmm.serving.protocol import ApiError, ImagePart, Message, VideoPart
from hopmm.structures import Frame

_IMAGE_FORMATS = ('JPEG', 'PNG', 'WEBP', 'GIF', 'BMP')  # some of Pillow's others run programs


class UploadedFile(NamedTuple):
    kind: str
    """`image` or `video`."""
    name: int | str
    """The file's name, or its position among a request's uploads of its kind, from 1."""
    content: bytes


class UploadedClip:
    """Uploaded images and videos, in order, as one clip.

    Videos are sampled with the model's own `sampling`. `times` and `cameras` are either empty or
    have one entry for each image or video.
    """

    def __init__(
        self,
        uploads: Iterable[UploadedFile],
        times: Sequence[float],
        cameras: Sequence[str],
        sampling: VideoSampling,
        limits: Limits,
    ) -> None:
        self.sampling, self.limits = sampling, limits
        self._uploads = list(uploads)
        check_count(len(self._uploads), limits)
        has_video = any(upload.kind == 'video' for upload in self._uploads)
        if times and has_video:
            raise UserError('"times" belong to images; a video has its own')
        check_label_counts(
            len(self._uploads), 'part(s)' if has_video else 'frame(s)', times, cameras
        )
        self._labels = times, cameras
        self._counts = list(map(self._count_frames, self._uploads))
        check_count(sum(self._counts), limits)

    def outline(self) -> list[Frame]:
        """Returns blank placeholder frames, so that the prompt can be measured before decoding."""
        return self._labelled(
            outline_video(count) if upload.kind == 'video' else [UnreadFrame.blank()]
            for upload, count in zip(self._uploads, self._counts, strict=True)
        )

    def frames(self) -> list[Frame]:
        parts, pixels = [], 0
        for upload, count in zip(self._uploads, self._counts, strict=True):
            with _reading(upload.kind, upload.name):
                if upload.kind == 'image':
                    parts.append([_read_image(upload.content, pixels, self.limits)])
                else:
                    room = (self.limits.max_megapixels * 10**6 - pixels) // count
                    parts.append(read_uploaded_video(upload.content, self.sampling, room))
            pixels += sum(frame.pixels.size // 3 for frame in parts[-1])
        return self._labelled(parts)

    def on_first_frames(self, labels: Sequence[str]) -> list[str]:
        """Turns a label for each upload into one for each frame."""
        pairs = zip(labels, self._counts, strict=True)
        return [text for label, count in pairs for text in (label, *[''] * (count - 1))]

    def _count_frames(self, upload: UploadedFile) -> int:
        if upload.kind == 'image':
            return 1
        with _reading(upload.kind, upload.name):
            return count_uploaded_frames(
                upload.content, self.sampling, self.limits.max_video_frames
            )

    def _labelled(self, parts: Iterable[Sequence[Frame]]) -> list[Frame]:
        return [
            replace(frame, time=frame.time if time is None else time, camera=camera)
            for frames, time, camera in itertools.zip_longest(parts, *self._labels)
            for frame in frames
        ]


def check_count(frames: int, limits: Limits) -> None:
    if frames > limits.max_frames:
        message = f'{frames} images, and the limit is {limits.max_frames}'
        raise ApiError(400, message, 'too_many_images', 'messages')


def uploads_in(messages: Sequence[Message]) -> Iterator[UploadedFile]:
    images, videos = itertools.count(1), itertools.count(1)
    for part in (part for message in messages for part in message.content):
        if isinstance(part, ImagePart):
            yield _from_data_url('image', next(images), part.image_url.url)
        elif isinstance(part, VideoPart):
            yield _from_data_url('video', next(videos), part.video_url.url)


def _read_image(content: bytes, earlier_pixels: int, limits: Limits) -> Frame:
    try:
        image = Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS)
    except Image.UnidentifiedImageError:
        raise UserError(f'it is none of {", ".join(_IMAGE_FORMATS)}') from None
    # From the header, before any decoding.
    if earlier_pixels + image.width * image.height > limits.max_megapixels * 1e6:
        raise UserError(
            f'the images come to over {limits.max_megapixels} megapixels; scale them down'
        )
    if getattr(image, 'is_animated', False) and image.format != 'MPO':
        raise UserError('it is animated; send it as a video, or each frame as an image')
    return read_frame(image)


@contextmanager
def _reading(kind: str, name: int | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise whatever they meet
        message = f'cannot read {kind} {name}: {first_line(error)}'
        raise ApiError(400, message, f'invalid_{kind}', 'messages') from error


def _from_data_url(kind: str, number: int, url: str) -> UploadedFile:
    head, _, content = url.partition(',')
    with _reading(kind, number):
        if not (head.startswith('data:') and head.endswith(';base64')):
            example = 'image/jpeg' if kind == 'image' else 'video/mp4'
            raise UserError(f'send it as data:{example};base64,...; no URL or path is opened')
        try:
            return UploadedFile(kind, number, base64.b64decode(content))
        except ValueError as error:
            raise UserError('its base64 is damaged') from error

"""Decodes the wanted frames of a video or a GIF with PyAV, seeking between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hopmm.errors import UserError, first_line
from hopmm.extras import import_extra
from hopmm.limits import MAX_PIXELS
from hopmm.media.archives import open_file
from hopmm.media.footage import Footage
from hopmm.media.frame import Frame
from hopmm.media.images import check_size
from hopmm.media.sampling import VideoSampling

_WORTH_SEEKING = 2.0  # seconds; across a smaller gap, decoding on is quicker
_SLACK = 1.0  # seconds by which a header may overstate the length
_TAIL = 60.0  # seconds at the end in which to look for the last frame


def read_video(
    footage: Footage, sampling: VideoSampling, max_pixels: int = MAX_PIXELS
) -> list[Frame]:
    """The frames on screen at the sampling's times. One that is there at two of them comes once."""
    camera = footage.cameras[0] if footage.cameras else None
    with _open(footage) as video:
        if (pixels := video.stream.width * video.stream.height) > max_pixels:
            raise UserError(
                f'a frame has {pixels:,} pixels, not up to {max_pixels:,}; scale it down'
            )
        shown = dict(video.frame_at(time) for time in video.sample_times(footage, sampling))
        return [Frame(_upright_pixels(frame), time, camera) for time, frame in shown.items()]


def count_frames(footage: Footage, sampling: VideoSampling) -> int:
    """The most that `read_video` gives, without decoding."""
    if sampling.fixed_count:
        return sampling.fixed_count
    with _open(footage) as video:
        return len(video.sample_times(footage, sampling))


class _Video:
    """Times are in seconds from the first frame, and are asked for in rising order."""

    def __init__(self, container: Any) -> None:
        if not container.streams.video:
            raise UserError('it holds no pictures')
        self.container = container
        self.stream = container.streams.best('video')
        self.stream.thread_count = 1  # the loader's workers decode in parallel
        self.origin = self.stream.start_time
        if self.origin is None:
            raise UserError('it has no timestamps; add them with: ffmpeg -i FILE -c copy NEW.mp4')
        check_size(self.stream.width, self.stream.height)
        self._frames: Iterator[Any] = iter(())
        self._current: Any = None
        self._next: Any = None

    def sample_times(self, footage: Footage, sampling: VideoSampling) -> list[float]:
        start, length = footage.start or 0.0, self._length()
        if start >= length:
            raise UserError(f'the clip starts at {start:g} s, and the video ends at {length:g} s')
        return sampling.times(start, min(footage.end or length, length))

    def frame_at(self, time: float) -> tuple[float, Any]:
        """The last frame that starts by `time`, and when it starts."""
        if self._current is None or time - self._time_of(self._current) > _WORTH_SEEKING:
            self._seek(time)
        while self._next is not None and self._time_of(self._next) <= time:
            self._current, self._next = self._next, next(self._frames, None)
        start = self._time_of(self._current)
        end = start + float((self._current.duration or 0) * self.stream.time_base)
        if self._next is None and time > end + _SLACK:
            raise UserError(f'it is cut off at {end:g} s')
        return start, self._current

    def _seek(self, time: float) -> None:
        # Without an index, as in MPEG-TS, a seek can land past the key frame that is needed.
        target, step_back = time, 1.0
        while True:
            offset = self.origin + int(target / self.stream.time_base)
            self.container.seek(offset, stream=self.stream)
            self._frames = self.container.decode(self.stream)
            self._current = next(self._frames, None)
            if self._current is not None and (self._time_of(self._current) <= time or target < 0):
                self._next = next(self._frames, None)
                return
            if target < 0:
                raise UserError('no frame can be decoded')
            target, step_back = target - step_back, 2 * step_back

    def _length(self) -> float:
        if self.stream.duration:
            return float(self.stream.duration * self.stream.time_base)
        # Matroska and FLV state only the longest stream's length, and a live recording none.
        stated = (self.container.duration or 0) / 1e6
        self.container.seek(int(max(stated - _TAIL, 0) * 1e6))
        packets = (p for p in self.container.demux(self.stream) if p.pts is not None)
        end = max((packet.pts + (packet.duration or 1) for packet in packets), default=self.origin)
        length = float((end - self.origin) * self.stream.time_base)
        if len(self.container.streams) == 1 and end * self.stream.time_base + _SLACK < stated:
            raise UserError(f'it is cut off at {length:g} s of {stated:g}')
        return length

    def _time_of(self, frame: Any) -> float:
        if frame.pts is None:
            raise UserError('a frame has no timestamp; convert it with: ffmpeg -i FILE NEW.mp4')
        return float((frame.pts - self.origin) * self.stream.time_base)


@contextmanager
def _open(footage: Footage) -> Iterator[_Video]:
    av = import_extra('av', 'video', 'reading a video')
    (path,) = footage.files
    local_only = {'protocol_whitelist': 'file'}  # a playlist could otherwise fetch URLs
    try:
        with (
            open_file(path) as file,
            av.open(file, 'r', container_options=local_only, metadata_errors='ignore') as container,
        ):
            yield _Video(container)
    except (av.FFmpegError, OSError, UserError) as error:
        cause = getattr(error, 'strerror', None) or first_line(error)
        raise UserError(f'cannot read the video {path}: {cause}') from error


def _upright_pixels(frame: Any) -> np.ndarray:
    from av.video.reformatter import VideoReformatter

    # PyAV's own reformatter keeps threads, for which a forked loader worker would wait for ever.
    pixels = VideoReformatter().reformat(frame, format='rgb24').to_ndarray()
    return np.rot90(pixels, round(frame.rotation / 90)).copy()

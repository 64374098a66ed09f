"""Decodes the wanted frames of a video or a GIF with PyAV, seeking between them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np

from hopmm.errors import UserError
from hopmm.extras import import_extra
from hopmm.limits import MAX_PIXELS
from hopmm.media.archives import open_file
from hopmm.media.decoding import check_clip_size, check_size, decoder_errors, note_unused_bits
from hopmm.media.footage import Footage
from hopmm.media.frame import Frame
from hopmm.media.mp4 import is_cut_off_mp4
from hopmm.media.notes import note
from hopmm.media.orientation import apply_display_matrix
from hopmm.media.sampling import VideoSampling

_WORTH_SEEKING = 2.0  # seconds; for a smaller gap, decoding forwards is faster than seeking
_PAST_A_KEY_FRAME = 30.0  # seconds; a seek across a smaller gap might decode frames again
_SLACK = 1.0  # seconds by which a header or a table may overstate the length
_NEARLY_SQUARE = 0.02  # scaling to an even size leaves pixels slightly off
_TAIL = 60.0  # seconds at the end in which to look for the last frame
_LOCAL = {'protocol_whitelist': 'file'}  # a playlist could otherwise fetch URLs
# No playlists at all, since they would open the server's own files.
_UPLOADED = {
    'protocol_whitelist': 'none',
    'format_whitelist': 'mp4,mov,webm,matroska,avi,mpegts,gif',
}


def read_video(footage: Footage, sampling: VideoSampling) -> list[Frame]:
    """Returns the frame on screen at each sampling time. A frame that is hit twice is kept once."""
    with _open(footage) as video:
        frames = video.sample_frames(footage, sampling, MAX_PIXELS)
        video.note_surprises(footage, frames)
        return frames


def read_uploaded_video(content: bytes, sampling: VideoSampling, max_pixels: int) -> list[Frame]:
    """Like `read_video`, for the bytes of a whole video from an untrusted client."""
    with _decoding(io.BytesIO(content), _UPLOADED) as video:
        if video.is_cut_off:
            raise UserError('it is cut off')
        return video.sample_frames(Footage(), sampling, max_pixels)


def count_uploaded_frames(content: bytes, sampling: VideoSampling, max_held: int) -> int:
    """Returns an upper bound on the number of frames that are sampled from an uploaded video.

    A video with more than `max_held` frames is refused, because all might have to be decoded.
    """
    with _decoding(io.BytesIO(content), _UPLOADED) as video:
        video.container.seek(0)
        packets = (packet for packet in video.container.demux(video.stream) if packet.size)
        if next(islice(packets, max_held, None), None):
            raise UserError(f'it holds over {max_held} frames; send a shorter one')
        return len(video.sample_times(Footage(), sampling))


class StretchFrames(NamedTuple):
    frames: list[Frame]
    waiting: list[Frame]
    """The frames decoded so far that a later segment may need."""


def read_stretches(
    stretches: Sequence[Footage], sampling: VideoSampling
) -> Iterator[StretchFrames]:
    """Yields what `read_video` gives for each segment of one video, decoding the video only once.

    Segments that show the same frame share one `Frame`. It stays in memory until its last segment,
    so the segments should be sorted by their end times.
    """
    (camera,) = stretches[0].cameras or (None,)
    with _open(stretches[0], worth_seeking=_PAST_A_KEY_FRAME) as video:
        times = [video.sample_times(footage, sampling) for footage in stretches]
        last_use = {time: number for number, own in enumerate(times) for time in own}
        ahead = sorted(last_use, reverse=True)
        shown: dict[float, Frame] = {}
        latest: list[Frame] = []
        for number, (footage, own) in enumerate(zip(stretches, times, strict=True)):
            video.check_clip_size(own)
            while ahead and ahead[-1] <= own[-1]:
                start, decoded = video.frame_at(time := ahead.pop())
                if not latest or latest[0].time != start:
                    latest = [Frame(_upright_pixels(decoded), start, camera)]
                shown[time] = latest[0]
            frames = list(dict.fromkeys(shown[time] for time in own))
            check_clip_size(len(frames), sum(frame.pixels.size // 3 for frame in frames))
            video.note_surprises(footage, frames)
            shown = {time: frame for time, frame in shown.items() if last_use[time] > number}
            yield StretchFrames(frames, [*shown.values(), *latest])


def video_length(path: str) -> float:
    """Returns a video's length in seconds, without decoding it."""
    with _open(Footage(video=path)) as video:
        return video.length


def count_frames(footage: Footage, sampling: VideoSampling) -> int:
    """Returns an upper bound on the number of frames that `read_video` gives, without decoding."""
    if sampling.fixed_count:
        return sampling.fixed_count
    with _open(footage) as video:
        return len(video.sample_times(footage, sampling))


class _Video:
    """An open video. Times are seconds from the first frame, and must be requested in order."""

    def __init__(self, container: Any, is_cut_off: bool, worth_seeking: float) -> None:
        if not container.streams.video:
            raise UserError('it holds no pictures')
        self.container, self.is_cut_off, self.worth_seeking = container, is_cut_off, worth_seeking
        self.stream = container.streams.best('video')
        if self.stream is None or self.stream.codec_context is None:
            raise UserError('its codec is unknown')
        self.stream.thread_count = 1  # the loader's workers decode in parallel
        self.origin = self.stream.start_time
        if self.origin is None:
            raise UserError('it has no timestamps; add them with: ffmpeg -i FILE -c copy NEW.mp4')
        check_size(self.stream.width, self.stream.height)
        self.length = self._length()
        self._frames: Iterator[Any] = iter(())
        self._current: Any = None
        self._next: Any = None

    def sample_times(self, footage: Footage, sampling: VideoSampling) -> list[float]:
        start, length = footage.start or 0.0, self.length
        if start >= length:
            raise UserError(f'the clip starts at {start:g} s, and the video ends at {length:g} s')
        return sampling.times(start, min(footage.end or length, length))

    def sample_frames(
        self, footage: Footage, sampling: VideoSampling, max_pixels: int
    ) -> list[Frame]:
        _check_pixels(self.stream, max_pixels)
        times = self.sample_times(footage, sampling)
        self.check_clip_size(times)
        shown = dict(self.frame_at(time) for time in times)
        for frame in shown.values():  # their size may change after the header
            _check_pixels(frame, max_pixels)
        check_clip_size(len(shown), sum(frame.width * frame.height for frame in shown.values()))
        (camera,) = footage.cameras or (None,)
        return [Frame(_upright_pixels(frame), time, camera) for time, frame in shown.items()]

    def check_clip_size(self, times: list[float]) -> None:
        """Checks the clip's size from the video's header, before any decoding."""
        count = min(len(times), self.stream.frames or len(times))
        check_clip_size(count, count * self.stream.width * self.stream.height)

    def frame_at(self, time: float) -> tuple[float, Any]:
        """Returns the start time of the frame that is on screen at `time`, and that frame."""
        if self._current is None or time - self._time_of(self._current) > self.worth_seeking:
            self._seek(time)
        while self._next is not None and self._time_of(self._next) <= time:
            self._current, self._next = self._next, next(self._frames, None)
        start = self._time_of(self._current)
        end = start + float((self._current.duration or 0) * self.stream.time_base)
        if self._next is None and time > end + _SLACK:
            raise UserError(f'it is cut off at {end:g} s')
        return start, self._current

    def note_surprises(self, footage: Footage, frames: list[Frame]) -> None:
        from av.stream import Disposition

        (path,) = footage.files
        tracks = [
            stream
            for stream in self.container.streams.video
            if not stream.disposition & Disposition.attached_pic  # a cover or a thumbnail
        ]
        if len(tracks) > 1 and self.stream in tracks:
            which = f'{path} (track {tracks.index(self.stream) + 1} of {len(tracks)})'
            note('videos with a second video track, of which only one is read', which)
        if self.is_cut_off:
            note('videos that are cut off', f'{path} ({self.length:g} s long)')
        if (footage.end or 0) > self.length + _SLACK:
            kind = "videos that are shorter than a clip's end, and are read to their own"
            note(kind, f'{path} ({self.length:g} s long)')
        if abs((aspect := self.stream.sample_aspect_ratio or 1) - 1) > _NEARLY_SQUARE:
            note('videos whose pixels are not square, and are read as stored', f'{path} ({aspect})')
        if self._current.format.components[0].bits == 16:
            note_unused_bits(np.array([frame.pixels.max() for frame in frames]), path)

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
def _open(footage: Footage, worth_seeking: float = _WORTH_SEEKING) -> Iterator[_Video]:
    import_extra('av', 'video', 'reading a video')  # a missing PyAV is not the file's fault
    (path,) = footage.files
    with (
        decoder_errors(f'cannot read the video {path}: '),
        open_file(path) as file,
        _decoding(file, _LOCAL, worth_seeking) as video,
    ):
        yield video


@contextmanager
def _decoding(
    file: IO[bytes], options: dict[str, str], worth_seeking: float = _WORTH_SEEKING
) -> Iterator[_Video]:
    av = import_extra('av', 'video', 'reading a video')
    is_cut_off, is_open = is_cut_off_mp4(file), False
    try:
        with av.open(file, 'r', container_options=options, metadata_errors='ignore') as opened:
            is_open = True
            yield _Video(opened, is_cut_off, worth_seeking)
    except av.InvalidDataError as error:
        fault = 'it is damaged' if is_open else 'it is damaged, or no video'
        raise UserError('it is cut off' if is_cut_off else fault) from error
    except av.ArgumentError as error:
        if is_open or not (formats := options.get('format_whitelist')):
            raise
        raise UserError(f'it is none of {formats.replace(",", ", ")}') from error


def _check_pixels(picture: Any, limit: int) -> None:
    if (pixels := picture.width * picture.height) > limit:
        raise UserError(f'a frame has {pixels:,} pixels, not up to {limit:,}; scale it down')


def _upright_pixels(frame: Any) -> np.ndarray:
    from av.sidedata.sidedata import SideDataContainer
    from av.video.reformatter import VideoReformatter

    check_size(frame.width, frame.height)
    # PyAV's own reformatter keeps threads, for which a forked loader worker would wait for ever.
    pixels = VideoReformatter().reformat(frame, format='rgb24').to_ndarray()
    # `frame.side_data` makes a reference cycle, which would keep the frame in memory.
    side_data = SideDataContainer(frame)  # type: ignore[call-arg]  # PyAV's stub has no __init__
    if (matrix := side_data.get('DISPLAYMATRIX')) is not None:
        pixels = apply_display_matrix(pixels, np.frombuffer(bytes(matrix), np.int32).reshape(3, 3))
    return pixels.copy()

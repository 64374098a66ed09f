"""The frames of a video's clips, for training, labelling and the server alike."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from hopmm.errors import UserError, import_extra
from hopmm.media.archives import file_version, open_file
from hopmm.media.checks import check_clip_size, check_size, decoder_errors, note
from hopmm.media.display import apply_display_matrix, tone_map
from hopmm.media.footage import Footage, VideoSampling
from hopmm.media.frame import Frame
from hopmm.media.packets import LONG_PAUSE
from hopmm.media.player import Player
from hopmm.media.timeline import SLACK, Span, Timeline
from hopmm.utils.limits import MAX_PIXELS

_WORTH_SEEKING = 2.0  # seconds; for a smaller gap, decoding forwards is faster than seeking
_PAST_A_KEY_FRAME = 30.0  # seconds; a seek across a smaller gap might decode frames again
_NEARLY_SQUARE = 0.02  # scaling to an even size leaves pixels slightly off
_LOCAL = {'protocol_whitelist': 'file'}  # a playlist could otherwise fetch URLs
# No playlists at all, since they would open the server's own files.
_UPLOADED = {
    'protocol_whitelist': 'none',
    'format_whitelist': 'mp4,mov,webm,matroska,avi,mpegts,gif',
}

_timelines: dict[tuple, Timeline] = {}  # a scan may read the whole file


class Excerpt(NamedTuple):
    """What a video holds for one clip."""

    frames: list[Frame]
    """The frame on screen at each sampling time. A frame that is hit twice is kept once."""
    waiting: list[Frame]
    """The frames decoded so far that a later clip may need."""
    lost: Span | None
    """The damage that has cost the clip a frame."""
    pause: Span | None
    """The long stretch without frames, if the whole clip lies in one."""


def read_video(footage: Footage, sampling: VideoSampling) -> list[Frame]:
    """Returns the frames of one clip, which is refused if it lacks any."""
    with open_video(footage) as player:
        frames = _whole_clip(player, footage, sampling, MAX_PIXELS)
        note_surprises(player, footage, frames)
        if player.damage or player.timeline.fault:
            note('videos that are cut off or damaged, but not in the frames used', footage.files[0])
        return frames


def read_uploaded_video(content: bytes, sampling: VideoSampling, max_pixels: int) -> list[Frame]:
    """Like `read_video`, for the bytes of a whole video from an untrusted client."""
    with _open_upload(content) as player:
        return _whole_clip(player, Footage(), sampling, max_pixels)


def count_uploaded_frames(content: bytes, sampling: VideoSampling, max_held: int) -> int:
    """Returns an upper bound on the number of frames that are sampled from an uploaded video.

    A video with more than `max_held` frames is refused, because all might have to be decoded.
    """
    with _open_upload(content, max_held) as player:
        return len(sampling.times(*bounds_of(Footage(), player.timeline.length)))


def count_frames(footage: Footage, sampling: VideoSampling) -> int:
    """Returns an upper bound on the number of frames that `read_video` gives, without decoding."""
    if sampling.fixed_count:
        return sampling.fixed_count
    with open_video(footage) as player:
        return len(sampling.times(*bounds_of(footage, player.timeline.length)))


def bounds_of(footage: Footage, length: float) -> Span:
    """Returns the part of a clip that lies in a video of this length."""
    if (start := footage.start or 0.0) >= length:
        raise UserError(f'the clip starts at {start:g} s, and the video ends at {length:g} s')
    return Span(start, min(footage.end or length, length))


@contextmanager
def open_video(footage: Footage, timeline: Timeline | None = None) -> Iterator[Player]:
    """Opens the footage's video. Any error while it is open names the file."""
    import_extra('av', 'video', 'reading a video')  # a missing PyAV is not the file's fault
    (path,) = footage.files
    with decoder_errors(f'cannot read the video {path}: '), open_file(path) as file:
        key = os.path.abspath(path), file_version(path)
        with closing(Player(file, _LOCAL, timeline or _timelines.get(key))) as player:
            _timelines[key] = player.timeline
            yield player


def read_clips(
    player: Player, clips: Sequence[Footage], sampling: VideoSampling, max_pixels: int = MAX_PIXELS
) -> Iterator[Excerpt]:
    """Yields each clip of one video, which is decoded only once.

    Clips that show the same frame share one `Frame`. It stays in memory until its last clip, so
    the clips should be sorted by their end times.
    """
    timeline, (camera,) = player.timeline, clips[0].cameras or (None,)
    worth_seeking = _PAST_A_KEY_FRAME if len(clips) > 1 else _WORTH_SEEKING
    long_pause = max(LONG_PAUSE, 10 * timeline.step)
    times = [sampling.times(*bounds_of(footage, timeline.length)) for footage in clips]
    last_use = {time: number for number, own in enumerate(times) for time in own}
    ahead = sorted(last_use, reverse=True)
    shown: dict[float, tuple[Frame | None, Span]] = {}
    latest = None
    for number, own in enumerate(times):
        count = min(len(own), timeline.frames)
        _check_pixels(player.stream, count, max_pixels)  # from the header, before any decoding
        while ahead and ahead[-1] <= own[-1]:
            decoded, span = player.frame_at(time := ahead.pop(), worth_seeking)
            if decoded is not None and (latest is None or latest.time != span.start):
                _check_pixels(decoded, count, max_pixels)  # the size may change after the header
                latest = Frame(_as_displayed(decoded, player.stream), span.start, camera)
            shown[time] = None if decoded is None else latest, span
        spans = dict(shown[time] for time in own)
        lost, first = spans.pop(None, None), shown[own[0]][1]
        is_paused = first.start < (clips[number].start or 0) and own[-1] < first.end
        pause = first if is_paused and first.end - first.start > long_pause else None
        shown = {time: each for time, each in shown.items() if last_use[time] > number}
        waiting = [latest, *(frame for frame, _ in shown.values())]
        yield Excerpt(list(filter(None, spans)), list(filter(None, waiting)), lost, pause)


def note_surprises(player: Player, footage: Footage, frames: list[Frame]) -> None:
    from av.stream import Disposition

    (path,), stream, length = footage.files, player.stream, player.timeline.length
    tracks = [
        track
        for track in player.container.streams.video
        if not track.disposition & Disposition.attached_pic  # a cover or a thumbnail
    ]
    if len(tracks) > 1 and stream in tracks:
        which = f'{path} (track {tracks.index(stream) + 1} of {len(tracks)})'
        note('videos with a second video track, of which only one is read', which)
    if (footage.end or 0) > length + SLACK:
        kind = "videos that are shorter than a clip's end, and are read to their own"
        note(kind, f'{path} ({length:g} s long)')
    if abs((aspect := stream.sample_aspect_ratio or 1) - 1) > _NEARLY_SQUARE:
        note('videos whose pixels are not square, and are read as stored', f'{path} ({aspect})')
    if stream.format.components[0].bits == 16 and max(f.pixels.max() for f in frames) < 16:
        note('16-bit pictures that use 12 bits or fewer, and so are read as nearly black', path)


def _whole_clip(
    player: Player, footage: Footage, sampling: VideoSampling, max_pixels: int
) -> list[Frame]:
    if fault := player.timeline.fault_before(footage.end):
        raise UserError(fault)
    (clip,) = read_clips(player, [footage], sampling, max_pixels)
    if clip.lost:
        raise UserError(f'it is damaged {clip.lost}')
    return clip.frames


def _open_upload(content: bytes, max_frames: float = math.inf) -> closing[Player]:
    import_extra('av', 'video', 'reading a video')
    return closing(Player(io.BytesIO(content), _UPLOADED, max_frames=max_frames))


def _check_pixels(picture: Any, count: int, limit: int) -> None:
    """Checks a clip of `count` frames with the size of `picture`."""
    check_size(picture.width, picture.height)
    if (pixels := picture.width * picture.height) > limit:
        raise UserError(f'a frame has {pixels:,} pixels, not up to {limit:,}; scale it down')
    check_clip_size(count, count * pixels)


def _as_displayed(frame: Any, stream: Any) -> np.ndarray:
    from av.sidedata.sidedata import SideDataContainer
    from av.video.reformatter import VideoReformatter

    # PyAV's own reformatter keeps threads, for which a forked loader worker would wait for ever.
    pixels = VideoReformatter().reformat(frame, format='rgb24').to_ndarray()
    pixels = tone_map(pixels, stream.codec_context.color_trc)
    # `frame.side_data` makes a reference cycle, which would keep the frame in memory.
    side_data = SideDataContainer(frame)  # type: ignore[call-arg]  # PyAV's stub has no __init__
    if (matrix := side_data.get('DISPLAYMATRIX')) is not None:
        pixels = apply_display_matrix(pixels, np.frombuffer(bytes(matrix), np.int32).reshape(3, 3))
    return pixels.copy()

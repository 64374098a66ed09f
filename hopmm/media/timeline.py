"""A video's length and its times, from its packets. Nothing is decoded."""

import math
from collections import deque
from contextlib import suppress
from typing import IO, Any, NamedTuple

from hopmm.errors import UserError
from hopmm.media.mp4 import Boxes
from hopmm.media.packets import Clock, is_broadcast, packets_of, seconds_at

SLACK = 1.0
"""Seconds by which a header or a table may misstate a video's length."""
KEY_FRAME_INTERVAL = 2.0
"""Seconds, at most, in nearly all cameras. Frames count as smeared for this long after damage."""

_PAST_ANY_END = 10**7  # seconds
_REORDERED = 3  # frames by which B-frames may carry an intact file past its header's length
_MATROSKA_OVERHEAD = 256  # the bytes that may lie between two packets
_TS_SYNC_BYTE = b'G'
_TS_UNITS = (0, 188), (4, 192), (0, 204)  # the place of the sync byte in a unit, and its size
_MOST_PACKETS_A_FRAME = 100  # with those of the sound
_MOST_CHECKED = 4_000_000  # bytes


class Span(NamedTuple):
    start: float
    end: float

    def __str__(self) -> str:
        return f'from {round(self.start, 2):g} s to {round(self.end, 2):g} s'


class Timeline(NamedTuple):
    """Times are seconds from the video's start, with each jump of its clock closed."""

    length: float
    frames: int
    is_seekable: bool
    """Whether a seek finds the times that playing from the start does."""
    holes: tuple[Span, ...]
    """Where packets were lost."""
    fault: str | None
    """Why the video ends too early, if it does."""

    def fault_before(self, end: float | None) -> str | None:
        """Returns the fault if it shortens a clip. An `end` of None is the video's."""
        return self.fault if end is None or round(end, 3) > round(self.length, 3) else None


def scan(stream: Any, file: IO[bytes], boxes: Boxes, max_frames: float) -> Timeline:
    """Reads the timeline of a newly opened video. Its header serves only as a check."""
    container, survey = stream.container, _Survey(stream, file)
    # An index has no jumps, so its end suffices, unless the frames must be counted.
    if boxes.is_indexed and not boxes.is_cut_off and max_frames == math.inf:
        with suppress(OSError):  # then all of it is read
            container.seek(stream.start_time + int(_PAST_ANY_END / stream.time_base), stream=stream)
    streams, errors, held = [stream] if stream.duration else container.streams, list[Exception](), 0
    for count, packet in enumerate(packets_of(*streams, errors=errors)):
        held += packet.stream is stream
        if held > max_frames or count > _MOST_PACKETS_A_FRAME * max_frames:
            raise UserError(f'it holds over {max_frames} frames; send a shorter one')
        survey.add(packet)
    if not (clock := survey.clock).frames:
        raise UserError('it is cut off' if boxes.is_cut_off else 'it holds no frames')

    last = seconds_at(round(clock.latest - _REORDERED * clock.step), stream)
    length, fault = seconds_at(clock.end, stream), None
    stated, missing = float((stream.duration or 0) * stream.time_base), survey.missing_seconds()
    if boxes.is_joined or survey.stops_at_another_file():
        fault = f'another file is appended at {length:g} s; join the parts with ffmpeg -f concat'
    elif boxes.is_cut_off:
        fault = f'it is cut off at {length:g} s'
    elif missing > SLACK:
        fault = f'it is cut off or damaged, with {length:g} s left of {length + missing:g} s'
    elif errors:
        fault = f'it is damaged from {length:g} s on'
    elif stated and not clock.has_jumps and last <= stated <= length + SLACK:
        length = stated  # the id of the last window depends on every digit
    frames = max(clock.frames, stream.frames if boxes.is_indexed else 0)
    is_seekable = not clock.has_jumps and missing <= SLACK
    return Timeline(length, frames, is_seekable, tuple(survey.holes), fault)


class _Survey:
    """Follows all the packets, to find what the demuxer has left out without an error."""

    def __init__(self, stream: Any, file: IO[bytes]) -> None:
        self.stream, self.file, self.kind = stream, file, stream.container.format.name
        self.clock, self.holes = Clock(stream), list[Span]()
        self._byte = self._skipped = 0  # the end of the latest packet, and the widest gap before it
        self._last_sound = 0.0
        self._recent: deque[Any] = deque(maxlen=4)  # a parser flags a loss a few packets early

    def add(self, packet: Any) -> None:
        self._skipped = max(self._skipped, (packet.pos or 0) - self._byte)
        self._byte = max(self._byte, packet.pos or 0) + packet.size
        if packet.stream is not self.stream:
            self._last_sound = max(self._last_sound, float((packet.pts or 0) * packet.time_base))
            return
        clock, holes = self.clock, self.holes
        end, dts, step = clock.end, clock.dts, clock.step
        clock.advance(packet)
        if self._recent and self._is_after_hole(packet, end, dts, 1.5 * step):
            smeared_until = seconds_at(clock.latest, self.stream) + KEY_FRAME_INTERVAL
            holes.append(Span(seconds_at(end, self.stream), smeared_until))
        if packet.is_keyframe:
            self._recent.clear()
            if holes and (now := seconds_at(clock.latest, self.stream)) < holes[-1].end:
                holes[-1] = Span(holes[-1].start, now)
        self._recent.append(packet)
        self._skipped = 0

    def missing_seconds(self) -> float:
        """How much more the header promises than the packets hold."""
        stream, end = self.stream, self.clock.end
        if is_broadcast(stream):  # it has no header, and FFmpeg guesses its length
            return 0.0
        if self.kind == 'avi':  # FFmpeg scales its duration to the file's size
            return float((stream.frames - end) * stream.time_base)
        if stream.duration:
            return float((stream.duration - end) * stream.time_base)
        # Matroska and FLV state only the end of their longest stream.
        stated = (stream.container.duration or 0) / 1e6
        return float(stated - max(end * stream.time_base, self._last_sound))

    def stops_at_another_file(self) -> bool:
        """Whether the file's first bytes come again after the last packet."""
        is_signed = self.kind in ('matroska,webm', 'flv', 'gif')
        return is_signed and self._read(0, 8) in self._read(self._byte, _MOST_CHECKED)

    def _is_after_hole(self, packet: Any, end: int, dts: int | None, long_step: float) -> bool:
        """A gap in time may be just a varying rate, so bytes must be missing or unused as well."""
        if self.kind == 'matroska,webm':
            return self.clock.end - end > long_step and self._skipped > _MATROSKA_OVERHEAD
        if self.kind != 'mpegts' or None in (packet.dts, dts) or packet.dts - dts <= long_step:
            return False
        # A join is flagged too, but goes on with a key frame.
        if not packet.is_keyframe and any(each.is_corrupt for each in self._recent):
            return True
        if None in (start := self._recent[-1].pos, packet.pos):
            return False
        units = self._read(start, min(abs(packet.pos - start), _MOST_CHECKED))
        return all(units[first::size].strip(_TS_SYNC_BYTE) for first, size in _TS_UNITS)

    def _read(self, start: int, size: int) -> bytes:
        demuxers_place = self.file.tell()
        self.file.seek(start)
        content = self.file.read(size)
        self.file.seek(demuxers_place)
        return content

"""A video's length and its times, from its packets. Nothing is decoded."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from hopmm.errors import UserError
from hopmm.media.mp4 import Boxes
from hopmm.processes import heartbeat

SLACK = 1.0
"""Seconds by which a header or a table may misstate a video's length."""
LONG_PAUSE = 10.0
"""Seconds without a frame that FFmpeg takes for a jump of the clock, in MPEG-TS and its like."""
KEY_FRAME_INTERVAL = 2.0
"""Seconds, at most, in nearly all cameras. Frames count as smeared for this long after damage."""

_JUMP = 30 * 3600  # seconds; FFmpeg's threshold in the other formats
_MOST_REORDERED = 16  # frames, in H.264 and HEVC
_MATROSKA_OVERHEAD = 256  # the bytes that may lie between two packets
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


class Clock:
    """Follows a video's packets in order, and shifts their timestamps past each jump."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.frames, self.has_jumps = stream, 0, False
        self.dts: int | None = None
        self._first = self.latest = self._duration = self._shift = self._earlier_shift = 0
        self._longest_step = float(
            (LONG_PAUSE if _is_broadcast(stream) else _JUMP) / stream.time_base
        )

    @property
    def step(self) -> float:
        """The mean ticks from one frame to the next, so far."""
        return (self.latest - self._first) / max(self.frames - 1, 1) or self._duration or 1

    @property
    def end(self) -> int:
        """The timestamp at which the latest frame ends."""
        return self.latest + (self._duration or 1)

    def advance(self, packet: Any) -> Any:
        """Returns the next packet, with its `pts` corrected."""
        is_shown = not packet.is_discard  # an edit list hides some frames
        if packet.pts is not None and is_shown:
            if not self.frames:
                self._first = self.latest = packet.pts
            elif self._is_jump(packet, self._shift):
                self._close_jump(packet)
            packet.pts += self._shift
            if packet.pts >= self.latest:
                self.latest, self._duration = packet.pts, packet.duration
        self.frames, self.dts = self.frames + is_shown, packet.dts
        return packet

    def _is_jump(self, packet: Any, shift: int) -> bool:
        ahead = packet.pts + shift - self.latest
        if ahead >= 0:  # the long steps of a time-lapse are no jumps
            return self.frames > 1 and ahead > max(self._longest_step, 10 * self.step)
        is_far = -ahead > _MOST_REORDERED * self.step
        if None in (packet.dts, self.dts) or packet.dts <= self.dts:
            return packet.is_keyframe or is_far
        return is_far and self.has_jumps

    def _close_jump(self, packet: Any) -> None:
        shift = self._earlier_shift  # B-frames from before a jump may be stored after it
        if packet.is_keyframe or self._is_jump(packet, shift):
            shift = self.latest + (self._duration or round(self.step)) - packet.pts
        self._shift, self._earlier_shift, self.has_jumps = shift, self._shift, True


def scan(stream: Any, file: IO[bytes], boxes: Boxes, max_frames: float) -> Timeline:
    """Reads the timeline of a newly opened video. Its header serves only as a check."""
    container, clock = stream.container, Clock(stream)
    # An index has no jumps, so its end suffices, unless the frames must be counted.
    if boxes.is_indexed and not boxes.is_cut_off and max_frames == math.inf:
        container.seek(stream.start_time + int(_JUMP / stream.time_base), stream=stream)
    packets = packets_of(*([stream] if stream.duration else container.streams))
    holes, last_sound = _follow(clock, _at_most(max_frames, packets, stream), file)
    if not clock.frames:
        raise UserError('it is cut off' if boxes.is_cut_off else 'it holds no frames')

    last, length, fault = seconds_at(clock.latest, stream), seconds_at(clock.end, stream), None
    stated = float((stream.duration or 0) * stream.time_base)
    if container.format.name == 'avi':  # whose duration FFmpeg scales to the file's size
        missing = stream.frames * stream.time_base - length
    elif stated:
        missing = stated - clock.end * stream.time_base
    else:  # Matroska and FLV state only the end of their longest stream
        missing = (container.duration or 0) / 1e6 - max(clock.end * stream.time_base, last_sound)
    if boxes.is_cut_off:
        fault = f'it is cut off at {length:g} s'
    elif missing > SLACK and not _is_broadcast(stream):
        fault = f'it is cut off or damaged, with {length:g} s left of {length + missing:g} s'
    elif boxes.is_joined:
        fault = f'another MP4 is appended at {length:g} s; join the parts with ffmpeg -f concat'
    elif stated and not clock.has_jumps and last - SLACK <= stated <= length + SLACK:
        length = stated  # the id of the last window depends on every digit
    frames = max(clock.frames, stream.frames if boxes.is_indexed else 0)
    return Timeline(length, frames, not clock.has_jumps and missing <= SLACK, holes, fault)


def _at_most(limit: float, packets: Iterator[Any], video: Any) -> Iterator[Any]:
    frames = 0
    for count, packet in enumerate(packets):
        frames += packet.stream is video
        if frames > limit or count > _MOST_PACKETS_A_FRAME * limit:
            raise UserError(f'it holds over {limit} frames; send a shorter one')
        yield packet


def _follow(
    clock: Clock, packets: Iterator[Any], file: IO[bytes]
) -> tuple[tuple[Span, ...], float]:
    """Runs the clock to the file's end. Returns the holes, and the time of the last other packet.

    Demuxers skip damage without an error, and a gap between frames may be just a varying rate. So
    a hole is a gap in time where bytes are missing or belong to no packet.
    """
    video, kind = clock.stream, clock.stream.container.format.name
    holes, last_other, byte, skipped = [], 0.0, 0, 0
    recent: deque[Any] = deque(maxlen=4)  # a parser hands on the flag of a loss a little early
    for packet in packets:
        position = max(byte, packet.pos or 0)
        byte, skipped = position + packet.size, max(skipped, position - byte)
        if packet.stream is not video:
            last_other = max(last_other, float((packet.pts or 0) * packet.time_base))
            continue
        end, dts, long_step = clock.end, clock.dts, 1.5 * clock.step
        clock.advance(packet)
        is_hole = False
        if recent and 'matroska' in kind:
            is_hole = clock.end - end > long_step and skipped > _MATROSKA_OVERHEAD
        elif kind == 'mpegts' and None not in (packet.dts, dts) and packet.dts - dts > long_step:
            # A join is flagged too, but goes on with a key frame.
            is_flagged = not packet.is_keyframe and any(each.is_corrupt for each in recent)
            is_hole = is_flagged or not _is_in_sync(file, recent[-1].pos, packet.pos)
        if is_hole:
            smeared_until = seconds_at(clock.latest, video) + KEY_FRAME_INTERVAL
            holes.append(Span(seconds_at(end, video), smeared_until))
        if holes and packet.is_keyframe:
            holes[-1] = Span(holes[-1].start, min(holes[-1].end, seconds_at(clock.latest, video)))
        recent.append(packet)
        skipped = 0
    return tuple(holes), last_other


def _is_in_sync(file: IO[bytes], start: int | None, end: int | None) -> bool:
    """Whether these bytes of MPEG-TS are whole units, each of which has the sync byte `G`."""
    if start is None or end is None:
        return True
    demuxers_place = file.tell()
    file.seek(start)
    content = file.read(min(abs(end - start), _MOST_CHECKED))
    file.seek(demuxers_place)
    return any(not content[first::size].strip(b'G') for first, size in _TS_UNITS)


def packets_of(*streams: Any) -> Iterator[Any]:
    """Yields the packets from where the file stands, until it ends or cannot be parsed."""
    import av

    is_broadcast = _is_broadcast(streams[0])
    # PyAV ends with an IndexError if it has met a stream that is not in the header.
    with suppress(av.InvalidDataError, IndexError):
        for packet in streams[0].container.demux(*streams):
            heartbeat()
            # A broadcast flags whole packets at each join. Other files end within such a packet.
            if packet.size and (is_broadcast or not packet.is_corrupt):
                yield packet


def seconds_at(timestamp: int, stream: Any) -> float:
    return float((timestamp - stream.start_time) * stream.time_base)


def _is_broadcast(stream: Any) -> bool:
    """Whether the format lets its clock jump, as MPEG-TS does."""
    import av

    return bool(stream.container.format.flags & av.format.Flags.ts_discont.value)

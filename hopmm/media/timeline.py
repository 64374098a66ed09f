"""A video's length and its times, from its packets. Nothing is decoded."""

import math
from contextlib import suppress
from typing import IO, Any, NamedTuple

from hopmm.errors import UserError
from hopmm.media.packets import Boxes, Clock, is_broadcast, lacks_units, packets_of

SLACK = 1.0
"""Seconds by which a header or a table may misstate a video's length."""
KEY_FRAME_INTERVAL = 2.0
"""Seconds, at most, in nearly all cameras. Frames count as smeared for this long after damage."""

_PAST_ANY_END = 10**7  # seconds
_REORDERED = 3  # frames by which B-frames may carry an intact file past its header's length
# The bytes that may lie between two packets, in the formats whose demuxers skip damage silently.
_OVERHEAD = {'matroska,webm': 256, 'asf': 2**14, 'ogg': 2**14, 'mpeg': 2**13}
_SIGNED = ('matroska,webm', 'flv', 'gif', 'asf')  # their first bytes come nowhere else
_UNKNOWN_COUNT = 2**30  # of frames, in an AVI that was written to a pipe
_MOST_PACKETS_A_FRAME = 100  # with those of the sound
_MOST_CHECKED = 4_000_000  # bytes


class Span(NamedTuple):
    start: float
    end: float

    def __str__(self) -> str:
        return f'from {round(self.start, 2):g} s to {round(self.end, 2):g} s'


class Timeline(NamedTuple):
    """Times are seconds from the video's start, with each jump of its clock closed."""

    origin: int
    """The timestamp of the start."""
    length: float
    frames: int
    step: float
    """The usual seconds from one frame to the next."""
    is_seekable: bool
    """Whether a seek finds the times that playing from the start does."""
    holes: tuple[Span, ...]
    """Where packets were lost."""
    fault: str | None
    """Why the video ends too early, if it does."""
    lacks_chunks: bool
    """Whether it is an AVI with fewer frames than it states. An AVI's times are only counts."""
    is_by_index: bool = False
    """Whether such an AVI must be read by its index, which has the true times."""

    def fault_before(self, end: float | None) -> str | None:
        """Returns the fault if it shortens a clip. An `end` of None is the video's."""
        return self.fault if end is None or round(end, 3) > round(self.length, 3) else None


def scan(stream: Any, file: IO[bytes], boxes: Boxes, max_frames: float) -> Timeline:
    """Reads the timeline of a newly opened video. Its header serves only as a check."""
    # An index has no jumps, so its end suffices, unless the frames must be counted.
    if boxes.is_indexed and not boxes.is_cut_off and stream.duration and max_frames == math.inf:
        with suppress(OSError):  # then all of it is read
            _seek_to_last_key_frame(stream)
    survey, errors, held = _Survey(stream, file, boxes.is_indexed), list[Exception](), 0
    streams = [stream] if boxes.is_indexed else stream.container.streams
    for count, packet in enumerate(packets_of(*streams, errors=errors)):
        held += packet.stream is stream
        if held > max_frames or count > _MOST_PACKETS_A_FRAME * max_frames:
            raise UserError(f'it holds over {max_frames} frames; send a shorter one')
        survey.add(packet)
    if not (clock := survey.clock).frames:
        raise UserError('it is cut off' if boxes.is_cut_off else 'it holds no frames')

    step = float(clock.usual_step * stream.time_base)
    length, fault = survey.seconds(clock.end), None
    last = survey.seconds(clock.latest) - min(_REORDERED * step, SLACK)
    stated, missing = float((stream.duration or 0) * stream.time_base), survey.missing_seconds()
    if boxes.is_joined or survey.stops_at_another_file():
        fault = f'another file is appended at {length:g} s; join the parts with ffmpeg -f concat'
    elif boxes.is_cut_off:
        fault = f'it is cut off at {length:g} s'
    elif missing > SLACK:
        fault = f'it is cut off or damaged, with {length:g} s left of {length + missing:g} s'
    elif (errors or is_broadcast(stream)) and survey.stops_early():
        fault = f'it cannot be read from {length:g} s on'
    elif stated and not clock.has_jumps and last <= stated <= length + SLACK:
        length = stated  # the id of the last window depends on every digit
    frames = max(clock.frames, stream.frames if boxes.is_indexed else 0)
    is_seekable = not clock.has_jumps and missing <= SLACK
    step, holes = min(step, length / frames), tuple(survey.holes)
    lacks_chunks = survey.kind == 'avi' and missing > 0
    return Timeline(survey.origin, length, frames, step, is_seekable, holes, fault, lacks_chunks)


def _seek_to_last_key_frame(stream: Any) -> None:
    end = stream.start_time + int(_PAST_ANY_END / stream.time_base)
    stream.container.seek(end, stream=stream)
    if all(packet.is_discard for packet in packets_of(stream)):  # an edit list has trimmed it
        end = stream.start_time
    stream.container.seek(end, stream=stream)


class _Survey:
    """Follows all the packets, to find what the demuxer has left out without an error."""

    def __init__(self, stream: Any, file: IO[bytes], is_indexed: bool) -> None:
        self.stream, self.file, self.kind = stream, file, stream.container.format.name
        self.clock, self.holes, self._is_indexed = Clock(stream), list[Span](), is_indexed
        self._byte = self._skipped = 0  # the end of the latest packet, and the widest gap before it
        self._last_sound = 0.0
        self._stated_start = stream.start_time  # if it is None, FFmpeg later guesses a wrong one
        self._previous: Any = None

    @property
    def origin(self) -> int:
        """FFmpeg probes only a few seconds, so it can miss the start of a slow or late video."""
        stated, first = self._stated_start, self.clock.first
        is_missed = stated is None or (first - stated) * self.stream.time_base > SLACK
        return first if is_missed and not self._is_indexed else stated or 0

    def seconds(self, timestamp: int) -> float:
        return float((timestamp - self.origin) * self.stream.time_base)

    def add(self, packet: Any) -> None:
        self._skipped = max(self._skipped, (packet.pos or 0) - self._byte)
        size = packet.size + sum(each.data_size for each in packet.iter_sidedata())
        self._byte = max(self._byte, packet.pos or 0) + size
        if packet.stream is not self.stream:
            end = ((packet.pts or 0) + (packet.duration or 0)) * packet.time_base
            self._last_sound = max(self._last_sound, float(end))
            return
        clock, holes = self.clock, self.holes
        end, step = clock.end, clock.step
        clock.advance(packet)
        if self._previous and self._is_after_hole(packet, end, 1.5 * step):
            holes.append(Span(self.seconds(end), self.seconds(clock.latest) + KEY_FRAME_INTERVAL))
        if packet.is_keyframe and holes and (now := self.seconds(clock.latest)) < holes[-1].end:
            holes[-1] = Span(holes[-1].start, now)
        self._previous, self._skipped = packet, 0

    def missing_seconds(self) -> float:
        """How much more the header promises than the packets hold."""
        stream, end = self.stream, self.clock.end
        if is_broadcast(stream):  # it has no header, and FFmpeg guesses its length
            return 0.0
        if self.kind == 'avi':  # FFmpeg scales its duration to the file's size
            return float((stream.frames % _UNKNOWN_COUNT - end) * stream.time_base)
        if stream.duration and 'mp4' in self.kind:
            return float((stream.duration - end) * stream.time_base)
        # The others state only the end of their longest stream.
        stated = (stream.container.duration or 0) / 1e6
        return float(stated - max(end * stream.time_base, self._last_sound))

    def stops_at_another_file(self) -> bool:
        """Whether the file's first bytes come again after the last packet."""
        return self.kind in _SIGNED and self._read(0, 8) in self._read(self._byte, _MOST_CHECKED)

    def stops_early(self) -> bool:
        """Whether more follows the last packet than the padding of a preallocated file."""
        rest = self._read(self._byte, _MOST_CHECKED)
        return len(rest) - rest.count(0) - rest.count(0xFF) > min(
            self._byte / 10, _MOST_CHECKED / 4
        )

    def _is_after_hole(self, packet: Any, end: int, long_step: float) -> bool:
        """A gap in time may be just a varying rate, so bytes must be missing or unused as well."""
        if self.kind != 'mpegts':
            is_skipped = self._skipped > _OVERHEAD.get(self.kind, math.inf)
            return is_skipped and self.clock.end - end > long_step
        before = self._previous
        if None in (packet.dts, before.dts, packet.pos, before.pos):
            return False
        if packet.dts - before.dts <= long_step:
            return False
        units = self._read(before.pos, min(abs(packet.pos - before.pos) + 8, _MOST_CHECKED))
        return lacks_units(units, may_be_joined=packet.is_keyframe)

    def _read(self, start: int, size: int) -> bytes:
        demuxers_place = self.file.tell()
        self.file.seek(start)
        content = self.file.read(size)
        self.file.seek(demuxers_place)
        return content

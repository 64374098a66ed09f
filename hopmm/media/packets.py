"""A video's packets, their clock, and the damage that the file's bytes show and FFmpeg does not."""

import os
from collections import deque
from collections.abc import Iterator
from statistics import median_low
from typing import IO, Any, NamedTuple

from hopmm.utils.processes import heartbeat

LONG_PAUSE = 10.0
"""Seconds without a frame that FFmpeg takes for a jump of the clock, in MPEG-TS and its like."""

_JUMP = 30 * 3600  # seconds; FFmpeg's threshold in the other formats
_STEPS_KEPT = 31
_MOST_REORDERED = 16  # frames, in H.264 and HEVC
_SYNC_BYTE = 0x47
_PADDING = 0x1FFF  # the highest id of a stream
_UNITS = (0, 188), (4, 192), (0, 204)  # the place of the sync byte in a unit, and its size


class Clock:
    """Follows a video's packets in order, and shifts their timestamps past each jump."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.frames, self.has_jumps = stream, 0, False
        self.dts: int | None = None
        self._steps: deque[int] = deque(maxlen=_STEPS_KEPT)
        self.first = self.latest = self._duration = self._shift = self._earlier_shift = 0
        self._longest_step = float(
            (LONG_PAUSE if is_broadcast(stream) else _JUMP) / stream.time_base
        )

    @property
    def step(self) -> float:
        """The mean ticks from one frame to the next, so far."""
        return (self.latest - self.first) / max(self.frames - 1, 1) or self._duration or 1

    @property
    def usual_step(self) -> float:
        """The median ticks by which the clock has lately advanced, which no one pause inflates."""
        return median_low(self._steps or [self.step])

    @property
    def end(self) -> int:
        """The timestamp at which the latest frame ends."""
        return self.latest + (self._duration or 1)

    def advance(self, packet: Any) -> Any:
        """Returns the next packet, with its `pts` corrected."""
        is_shown = not packet.is_discard  # an edit list hides some frames
        if packet.pts is not None and is_shown:
            if not self.frames:
                self.first = self.latest = packet.pts
            elif self._is_jump(packet, self._shift):
                self._close_jump(packet)
            packet.pts += self._shift
            if packet.pts > self.latest:
                self._steps.append(packet.pts - self.latest)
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


def packets_of(*streams: Any, errors: list[Exception] | None = None) -> Iterator[Any]:
    """Yields the packets from where the file stands. An error ends them, and joins `errors`."""
    import av

    flags_joins = is_broadcast(streams[0])
    try:
        for packet in streams[0].container.demux(*streams):
            heartbeat()
            # A broadcast flags whole packets at each join. Other files end within such a packet.
            if packet.size and (flags_joins or not packet.is_corrupt):
                yield packet
    except av.FFmpegError as error:
        if errors is not None:
            errors.append(error)
    except IndexError:  # PyAV's way to end, if it has met a stream that is not in the header
        return


def is_broadcast(stream: Any) -> bool:
    """Whether the format lets its clock jump, as MPEG-TS does."""
    import av

    return bool(stream.container.format.flags & av.format.Flags.ts_discont.value)


class Boxes(NamedTuple):
    is_indexed: bool
    """Whether the file is an MP4 with one index of all its frames, and no fragments."""
    is_cut_off: bool
    is_joined: bool
    """Whether a second MP4 follows, of which FFmpeg reads nothing."""


def read_boxes(file: IO[bytes]) -> Boxes:
    """Walks an MP4 file's boxes, since FFmpeg reads some broken files as short ones."""
    size, position, kinds = file.seek(0, os.SEEK_END), 0, [b'']
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length, kind = int.from_bytes(header[:4], 'big'), header[4:8]
        if length == 1:  # the true length follows, in 64 bits
            length = int.from_bytes(header[8:], 'big')
        if not length and kind == b'mdat':  # it runs to the file's end, wherever that is
            return Boxes(False, False, False)
        if length < 8 or not kind.isalnum():  # it is no box
            break
        kinds.append(kind)
        position += length
    is_fragmented = b'moof' in kinds
    is_indexed = b'moov' in kinds and not is_fragmented
    # Cameras append their own data to an indexed file, but no fragment is found past such bytes.
    ends_wrongly = position != size if is_fragmented else position > size
    is_cut_off = ends_wrongly and kinds[-1] in (b'moof', b'mdat')
    return Boxes(is_indexed, is_cut_off, kinds.count(b'moov') > 1)


def lacks_units(units: bytes, may_be_joined: bool) -> bool:
    """Whether a stretch of an MPEG-TS file has lost units, past which FFmpeg reads on.

    Each unit starts with a sync byte, and those of a stream are counted modulo 16. A join breaks
    the count too. It goes on with a key frame, which `may_be_joined` stands for.
    """
    for first, size in _UNITS:
        heads = [units[n : n + 4] for n in range(first, len(units) - 3, size)]
        if all(head[0] == _SYNC_BYTE for head in heads):
            return _skips_a_count(heads) and not may_be_joined
    return True


def _skips_a_count(heads: list[bytes]) -> bool:
    counts: dict[int, int] = {}
    for head in heads:
        stream = int.from_bytes(head[1:3], 'big') & _PADDING
        if stream != _PADDING and (head[3] - counts.get(stream, head[3])) % 16 > 1:
            return True
        counts[stream] = head[3]
    return False

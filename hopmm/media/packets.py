"""A video's packets, and the clock that gives them the times at which a player shows them."""

from collections import deque
from collections.abc import Iterator
from statistics import median_low
from typing import Any

from hopmm.utils.processes import heartbeat

LONG_PAUSE = 10.0
"""Seconds without a frame that FFmpeg takes for a jump of the clock, in MPEG-TS and its like."""

_JUMP = 30 * 3600  # seconds; FFmpeg's threshold in the other formats
_STEPS_KEPT = 31
_MOST_REORDERED = 16  # frames, in H.264 and HEVC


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

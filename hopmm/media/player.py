"""Decodes the frame that is on screen at each time, seeking between the times."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import IO, Any, NamedTuple

from hopmm.errors import UserError
from hopmm.media.checks import check_size
from hopmm.media.packets import Clock, packets_of, read_boxes
from hopmm.media.timeline import KEY_FRAME_INTERVAL, SLACK, Span, Timeline, scan

_MOST_HELD = 1000  # packets that wait for a later key frame to make them needless
_PLACEHOLDER_BYTES = 19  # Xvid writes such packets, and some are flagged as key frames


class Shown(NamedTuple):
    start: float
    frame: Any


class Player:
    """An open video. Times must be requested in order. Its `timeline` is scanned unless given."""

    def __init__(
        self,
        file: IO[bytes],
        options: Mapping[str, str],
        timeline: Timeline | None = None,
        max_frames: float = math.inf,
    ) -> None:
        self._file, self._options, self._boxes = file, options, read_boxes(file)
        self._open(bool(timeline and timeline.is_by_index))
        self.timeline = timeline or self._scan(max_frames)
        self.damage = list(self.timeline.holes)
        """The stretches without sound frames, as far as they are known."""
        self._frames: Iterator[Shown] = iter(())
        self._current: Shown | None = None
        self._next: Shown | None = None

    def close(self) -> None:
        self._frames = iter(())  # which refers to this player, and would keep its decoder in memory
        self.container.close()

    def frame_at(self, time: float, worth_seeking: float) -> tuple[Any, Span]:
        """Returns the frame at `time` and its time on screen, or else None and the damage there."""
        is_far = self._next and time - self._next.start > worth_seeking
        if self._current is None or is_far:
            self._seek(time)
        while self._next and self._next.start <= time:
            self._current, self._next = self._next, next(self._frames, None)
        assert self._current is not None
        for span in self.damage:
            if span.start <= time < span.end:
                return None, span
        end = self._next.start if self._next else self.timeline.length
        return self._current.frame, Span(self._current.start, end)

    def _scan(self, max_frames: float) -> Timeline:
        timeline = scan(self.stream, self._file, self._boxes, max_frames)
        if not timeline.lacks_chunks:
            return timeline
        self.container.close()
        self._open(by_index=True)
        indexed = scan(self.stream, self._file, self._boxes, max_frames)
        if indexed.frames > timeline.frames:
            return indexed._replace(is_by_index=True)
        self.container.close()
        self._open(by_index=False)
        return timeline

    def _open(self, by_index: bool) -> None:
        import av

        self._file.seek(0)
        # A part of a joined MPEG-TS file may number its streams differently.
        options = {**self._options, 'merge_pmt_versions': '1'}
        options |= {'fflags': '+sortdts'} if by_index else {}
        try:
            self.container = av.open(
                self._file, 'r', container_options=options, metadata_errors='ignore'
            )
        except (av.InvalidDataError, av.EOFError) as error:
            fault = 'it is cut off' if self._boxes.is_cut_off else 'it is damaged, or no video'
            raise UserError(fault) from error
        except av.ArgumentError as error:
            if not (formats := options.get('format_whitelist')):
                raise
            raise UserError(f'it is none of {formats.replace(",", ", ")}') from error
        if not self.container.streams.video:
            raise UserError('it holds no pictures')
        self.stream: Any = self.container.streams.best('video')
        if self.stream is None or self.stream.codec_context is None:
            raise UserError('its codec is unknown')
        if self.container.format.flags & av.format.Flags.no_timestamps.value:
            raise UserError(
                'it has no timestamps, so its frame rate is unknown; give that as FPS in: '
                'ffmpeg -r FPS -i FILE NEW.mp4'
            )
        self.stream.thread_count = 1  # the loader's workers decode in parallel
        check_size(self.stream.width, self.stream.height)

    def _seek(self, time: float) -> None:
        # Without an index, as in MPEG-TS, a seek can land past the key frame that is needed.
        target, step_back = time, 1.0
        while True:
            self._frames = self._sound_frames(self._packets_from(target), is_all=target < 0)
            first = self._current = next(self._frames, None)
            if target < 0 or (first and first.start <= time):
                break
            target, step_back = target - step_back, 2 * step_back
        self._next = next(self._frames, None)
        if not first:
            raise UserError('no frame can be decoded')
        # A stream may begin between two key frames. The first picture then fills a short wait.
        if target < 0 and first.start > KEY_FRAME_INTERVAL:
            self.damage.append(Span(0, first.start))

    def _packets_from(self, time: float) -> Iterator[Any]:
        """Returns the packets from the last key frame before `time`, by a seek if that works."""
        import av

        timestamp = self.timeline.origin + int(time / self.stream.time_base)
        if time >= 0 and self.timeline.is_seekable:
            with suppress(av.FFmpegError):
                self.container.seek(timestamp, stream=self.stream)
                return packets_of(self.stream)
        self.container.close()
        self._open(self.timeline.is_by_index)
        packets, held = packets_of(self.stream), list[Any]()
        if not self.timeline.is_seekable:
            packets = map(Clock(self.stream).advance, packets)
        for packet in packets:
            is_past = packet.pts is not None and packet.pts > timestamp
            if packet.is_keyframe and packet.size > _PLACEHOLDER_BYTES and not is_past:
                held.clear()
            held.append(packet)
            if is_past or len(held) == _MOST_HELD:
                break
        return chain(held, packets)

    def _sound_frames(self, packets: Iterator[Any], is_all: bool) -> Iterator[Shown]:
        """Yields the frames, and adds the stretches that it leaves out to `damage`.

        The frames after an error are smeared, until a key frame or new content replaces them.
        """
        end = 0.0 if is_all else None  # of the latest sound frame
        failed = -math.inf  # the time of the latest error since then
        for start, frame in self._decode(packets):
            if frame is None or frame.is_corrupt:
                failed = max(failed, start)
            elif start > failed + (0 if frame.key_frame else KEY_FRAME_INTERVAL):
                if end is not None and failed > -math.inf:
                    self.damage.append(Span(end, max(end, start)))
                duration = float((frame.duration or 0) * self.stream.time_base)
                end, failed = start + duration, -math.inf
                yield Shown(start, frame)
        length = self.timeline.length
        if end is not None and (failed > -math.inf or end + SLACK < length):
            self.damage.append(Span(end, max(end, length)))

    def _decode(self, packets: Iterator[Any]) -> Iterator[Shown]:
        """Yields every frame that decodes, and None in place of each that does not."""
        import av

        stream, following, has_key_frame = self.stream, None, False
        # AVI has no times of display, and FFmpeg's guesses for B-frames are out of order.
        is_guessed = self.container.format.name == 'avi' and stream.codec_context.has_b_frames
        in_order: deque[int] = deque(maxlen=stream.codec_context.reorder_depth + 1)
        for packet in chain(packets, [None]):
            if is_guessed and packet is not None:
                in_order.append(packet.dts + 1)  # as FFmpeg counts in any AVI
            has_key_frame |= packet is not None and packet.is_keyframe
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                if has_key_frame and packet is not None and packet.pts is not None:
                    yield Shown(self._seconds(packet.pts), None)
                continue
            for frame in frames:
                stamp = in_order.popleft() if in_order else frame.pts
                stamp = following if stamp is None else stamp  # MPEG-PS stamps only some frames
                if stamp is not None:
                    following = stamp + (frame.duration or 1)
                    yield Shown(self._seconds(stamp), frame)

    def _seconds(self, timestamp: int) -> float:
        return float((timestamp - self.timeline.origin) * self.stream.time_base)

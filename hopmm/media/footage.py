"""Where a sample's frames are, and which frames of a video are taken."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from hopmm.errors import UserError, require_positive_int
from hopmm.utils.limits import MAX_FRAMES

_VIDEO_SUFFIXES = (
    *('.3gp', '.avi', '.flv', '.gif', '.h264', '.h265', '.hevc', '.m2ts', '.m4v', '.mkv'),
    *('.mov', '.mp4', '.mpeg', '.mpg', '.mts', '.ogv', '.ts', '.webm', '.wmv'),
)
_IMAGE_SUFFIXES = ('.bmp', '.jpeg', '.jpg', '.png', '.tif', '.tiff', '.webp')
_DEFAULT_FRAMES = 5  # LingoQA's count, and the most that LLaVA-1.5 takes with room for text


class Footage(NamedTuple):
    """Where a sample's frames are: image files, or a segment of a video.

    A text-only question has an empty `Footage()`. Build any other with `Footage.of`, which checks
    the arguments.

    Examples:
        >>> from hopmm.media import Footage
        >>> Footage.of(['front.jpg', 'rear.jpg'], cameras=['front', 'rear']).files
        ('front.jpg', 'rear.jpg')
        >>> segment = Footage.of(['videos/drive.mp4'], start=0.5, end=1.5)
        >>> segment.video, segment.start, segment.end
        ('videos/drive.mp4', 0.5, 1.5)
    """

    images: tuple[str, ...] = ()
    """The paths of the images, in order. Empty for a video."""
    video: str | None = None
    """The path of the video, or None for images."""
    start: float | None = None
    """Where the segment starts, in seconds from the start of the video. None means 0."""
    end: float | None = None
    """Where the segment ends, in seconds from the start of the video. None means its end."""
    times: tuple[float, ...] = ()
    """Each image's time in seconds, if known."""
    cameras: tuple[str, ...] = ()
    """The name of each image's camera, or of the video's one camera, if known."""

    @classmethod
    def of(
        cls,
        files: Sequence[str],
        start: float | None = None,
        end: float | None = None,
        times: Sequence[float] = (),
        cameras: Sequence[str] = (),
        video: bool = False,
    ) -> 'Footage':
        """Builds a `Footage`, and checks that its arguments agree. No file is opened.

        Args:
            files: The paths of the images, or a list with the path of one video.
            start: Where the video's segment starts, in seconds.
            end: Where the video's segment ends, in seconds.
            times: Each image's time in seconds. A video takes none.
            cameras: The name of each file's camera.
            video: If true, the file is a video whatever its extension. By default the extension
                decides.

        Returns:
            The footage, with either `images` or `video` set.

        Raises:
            UserError: If the arguments disagree, as when `start` is given for images, or if there
                are too many files.
        """
        check_frame_count(len(files))
        check_label_counts(len(files), 'file(s)', times, cameras)
        if not video and not any(map(is_video, files)):
            if start is not None or end is not None:
                raise UserError('"start" and "end" cut a video, and there is none')
            return cls(tuple(files), times=tuple(times), cameras=tuple(cameras))
        if len(files) != 1:
            raise UserError(
                f'a clip is one video or a list of images, not these {len(files)} files'
            )
        if times:
            raise UserError('"times" belong to images; cut a video with "start" and "end"')
        if start is not None and start < 0:
            raise UserError(f'the clip starts at {start:g} s, before its video does')
        if end is not None and end <= (start or 0):
            fault = 'has no length' if end == (start or 0) else 'ends before it starts'
            raise UserError(f'the clip from {start or 0:g} s to {end:g} s {fault}')
        return cls((), files[0], start, end, cameras=tuple(cameras))

    @property
    def files(self) -> tuple[str, ...]:
        """The paths of the images, or the path of the video alone."""
        return self.images if self.video is None else (self.video,)


@dataclass(frozen=True)
class VideoSampling:
    """Chooses which frames of a video the model sees. A config sets it as `model.video`.

    The clip is divided into equal parts, and the middle frame of each part is taken.

    Args:
        num_frames: The number of parts. By default it is 5, or `max_frames` if that is less.
        fps: The number of parts per second. Give either this or `num_frames`.
        max_frames: The upper limit on the number of parts. With `fps`, a clip that would exceed it
            is sampled at a lower rate.
        min_frames: With `fps`, a clip that would have fewer parts is sampled at a higher rate.

    Examples:
        >>> from hopmm.media import VideoSampling
        >>> VideoSampling(num_frames=4).times(0, 8)
        [1.0, 3.0, 5.0, 7.0]
        >>> VideoSampling(fps=2).times(10, 11)
        [10.25, 10.75]
    """

    num_frames: int | None = None
    fps: float | None = None
    max_frames: int = 32
    min_frames: int = 1

    def __post_init__(self) -> None:
        if self.num_frames is not None and self.fps is not None:
            raise UserError('model.video takes num_frames or fps; set the other to None')
        if self.fps is not None and not (
            isinstance(self.fps, int | float) and 0 < self.fps < math.inf
        ):
            raise UserError(f'model.video.fps must be a number above 0, not {self.fps!r}')
        for name in ['max_frames'] if self.num_frames is None else ['max_frames', 'num_frames']:
            require_positive_int(f'model.video.{name}', getattr(self, name))
            if getattr(self, name) > MAX_FRAMES:
                raise UserError(f'model.video.{name} is over the limit of {MAX_FRAMES}')
        require_positive_int('model.video.min_frames', self.min_frames)
        if (self.num_frames or 0) > self.max_frames:
            raise UserError(f'model.video.num_frames is over its max_frames of {self.max_frames}')

    @classmethod
    def from_config(cls, cfg: Mapping | None) -> 'VideoSampling':
        """Builds the sampling from a config's `model.video`.

        Args:
            cfg: A dict with any of the constructor's arguments, or None for the defaults.

        Returns:
            The sampling.
        """
        keys = [field.name for field in fields(cls)]
        if not isinstance(cfg, Mapping | None) or set(cfg or ()) - set(keys):
            raise UserError(f'model.video must be a dict of {", ".join(keys)}, not {cfg!r}')
        return cls(**(cfg or {}))

    @property
    def fixed_count(self) -> int | None:
        """The number of frames per clip, or None if it depends on the clip's length."""
        return None if self.fps else self.num_frames or min(_DEFAULT_FRAMES, self.max_frames)

    def times(self, start: float, end: float) -> list[float]:
        """Computes the times at which a clip is sampled.

        Args:
            start: Where the clip starts, in seconds.
            end: Where the clip ends, in seconds.

        Returns:
            The middle of each part, in seconds. There is always at least one.
        """
        by_rate = max(self.min_frames, round((end - start) * (self.fps or 0)))
        count = self.fixed_count or min(by_rate, self.max_frames)
        return [start + (end - start) * (part + 0.5) / count for part in range(count)]


def is_video(path: str) -> bool:
    return path.lower().endswith(_VIDEO_SUFFIXES)


def is_image(path: str) -> bool:
    return path.lower().endswith(_IMAGE_SUFFIXES)


def check_label_counts(
    count: int, unit: str, times: Sequence[float], cameras: Sequence[str]
) -> None:
    for name, values in (('times', times), ('cameras', cameras)):
        if values and len(values) != count:
            raise UserError(f'{len(values)} "{name}" for {count} {unit}')


def check_frame_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise UserError(f'{count} frames in one clip, and the limit is {MAX_FRAMES}')

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

from hopmm.errors import UserError, require_positive_int
from hopmm.utils.limits import MAX_FRAMES

_DEFAULT_FRAMES = 5  # LingoQA's count, and the most that LLaVA-1.5 takes with room for text


@dataclass(frozen=True)
class VideoSampling:
    """Chooses which frames of a video the model sees. A config sets it as `model.video`.

    The clip is divided into equal parts, and the middle frame of each part is taken.

    Args:
        num_frames: The number of parts. By default it is 5, or `max_frames` if that is less.
        fps: The number of parts per second. Give either this or `num_frames`.
        max_frames: The upper limit on the number of parts. With `fps`, a clip that would exceed it
            is sampled at a lower rate.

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
        if (self.num_frames or 0) > self.max_frames:
            raise UserError(f'model.video.num_frames is over its max_frames of {self.max_frames}')

    @classmethod
    def from_config(cls, cfg: Mapping | None) -> 'VideoSampling':
        """Builds the sampling from a config's `model.video`.

        Args:
            cfg: A dict with any of `num_frames`, `fps` and `max_frames`, or None for the defaults.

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
        by_rate = max(1, round((end - start) * (self.fps or 0)))
        count = self.fixed_count or min(by_rate, self.max_frames)
        return [start + (end - start) * (part + 0.5) / count for part in range(count)]

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

from hopmm.errors import UserError, require_positive_int
from hopmm.limits import MAX_FRAMES

_DEFAULT_FRAMES = 5  # LingoQA's count, and the most that LLaVA-1.5 takes with room for text


@dataclass(frozen=True)
class VideoSampling:
    """How a video becomes frames: it is cut into equal parts, and each gives its middle frame.

    Args:
        num_frames: How many parts. 5, unless `fps` is given.
        fps: In place of a count, parts a second.
        max_frames: The most parts. With `fps`, a longer clip is sampled more thinly.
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
        keys = [field.name for field in fields(cls)]
        if not isinstance(cfg, Mapping | None) or set(cfg or ()) - set(keys):
            raise UserError(f'model.video must be a dict of {", ".join(keys)}, not {cfg!r}')
        return cls(**(cfg or {}))

    @property
    def fixed_count(self) -> int | None:
        """The number of frames, unless it depends on the clip's length."""
        return None if self.fps else self.num_frames or min(_DEFAULT_FRAMES, self.max_frames)

    def times(self, start: float, end: float) -> list[float]:
        by_rate = max(1, round((end - start) * (self.fps or 0)))
        count = self.fixed_count or min(by_rate, self.max_frames)
        return [start + (end - start) * (part + 0.5) / count for part in range(count)]

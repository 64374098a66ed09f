import math
from dataclasses import dataclass

from hopmm.errors import UserError
from hopmm.utils.limits import MAX_OVERLAP

DEFAULT_SECONDS = 4.0
_SHORTEST = 0.01


@dataclass(frozen=True)
class Windows:
    """How a video is cut into windows. Both values are seconds, rounded to the millisecond."""

    length: float
    stride: float

    @classmethod
    def of(cls, length: float | None, stride: float | None) -> 'Windows':
        """Validates the values and fills in the defaults, with which windows do not overlap."""
        length = DEFAULT_SECONDS if length is None else length
        stride = length if stride is None else stride
        for name, seconds in (('--window', length), ('--stride', stride)):
            if not isinstance(seconds, int | float) or not _SHORTEST <= seconds < math.inf:
                raise UserError(f'{name} must be seconds from {_SHORTEST} up, not {seconds!r}')
        if length > MAX_OVERLAP * stride:
            raise UserError(f'--window may be up to {MAX_OVERLAP} times --stride; raise the stride')
        return cls(float(length), float(stride))

    def within(self, start: float, end: float) -> list[tuple[float, float]]:
        """Returns each window's (start, end), until one reaches `end`. That may be shorter."""
        first, last, length, stride = (
            round(1000 * seconds) for seconds in (start, end, self.length, self.stride)
        )
        starts = range(first, min(last, last - length + stride), stride) or [first]
        return [(each / 1000, min(each + length, max(last, each + 1)) / 1000) for each in starts]

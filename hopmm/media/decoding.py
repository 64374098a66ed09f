"""What reading images and reading videos share: the limits, and decoders' errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from hopmm.errors import UserError, first_line
from hopmm.utils.limits import MAX_CLIP_PIXELS, MAX_PIXELS, MAX_SIDE


@contextmanager
def decoder_errors(prefix: str = '') -> Iterator[None]:
    """Turns any exception into a `UserError`: on a damaged file, decoders raise all kinds."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, 'strerror', None) or first_line(error)
        raise UserError(f'{prefix}{cause}') from error


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise UserError(
            f'{width} x {height} pixels, and the limit is {MAX_PIXELS:,} with {MAX_SIDE:,} a side; '
            'scale it down'
        )


def check_clip_size(frames: int, pixels: int, clip: str = 'the clip') -> None:
    if pixels > MAX_CLIP_PIXELS:
        raise UserError(
            f'{clip} has {pixels:,} pixels in {frames} frames, and the limit is '
            f'{MAX_CLIP_PIXELS:,}; scale them down, or take fewer'
        )

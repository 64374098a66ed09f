import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hopmm.errors import UserError, first_line
from hopmm.limits import MAX_PIXELS, MAX_SIDE
from hopmm.media.archives import open_file
from hopmm.media.frame import Frame


def read_frame(source: Any) -> Frame:
    """From an image file, a PIL image, or a uint8 array in RGB or grey."""
    if isinstance(source, Frame):
        return source
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _from_image(source)
    if not isinstance(source, str | os.PathLike):
        raise UserError(f'a frame is a path, a PIL image or an array, not {type(source).__name__}')
    try:
        with open_file(os.fspath(source)) as file, Image.open(file) as image:
            # Cameras' MPO files are photos with a preview as their second picture.
            if getattr(image, 'is_animated', False) and image.format != 'MPO':
                raise ValueError('it holds several frames; save it as a GIF or an MP4')
            return _from_image(image)
    except UnidentifiedImageError as error:
        raise UserError(f'cannot read the image {source}: not a known image format') from error
    except (OSError, ValueError, SyntaxError, UserError, Image.DecompressionBombError) as error:
        cause = getattr(error, 'strerror', None) or first_line(error)
        raise UserError(f'cannot read the image {source}: {cause}') from error


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise UserError(
            f'{width} x {height} pixels, and the limit is {MAX_PIXELS:,} with {MAX_SIDE:,} a side; '
            'scale it down'
        )


def _from_image(image: Image.Image) -> Frame:
    check_size(*image.size)  # from the header, before any decoding
    if image.mode == 'F' or (image.mode == 'I' and image.format == 'TIFF'):
        raise UserError('32-bit pixels have no fixed range; save them with 8 or 16 bits')
    upright = ImageOps.exif_transpose(image) or image
    if upright.mode.startswith('I'):  # 16-bit grey, which convert() would clip to white
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return Frame(np.asarray(upright.convert('RGB')))


def _from_array(array: np.ndarray) -> Frame:
    is_picture = array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,)) and array.size
    if array.dtype != np.uint8 or not is_picture:
        raise UserError(
            f'a frame must be uint8 of shape (height, width, 3), not {array.dtype} {array.shape}'
        )
    return _from_image(Image.fromarray(array))

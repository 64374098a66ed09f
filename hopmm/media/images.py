import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from hopmm.errors import UserError
from hopmm.media.archives import open_file
from hopmm.media.checks import check_size, decoder_errors, note
from hopmm.media.display import apply_exif_orientation, is_sideways
from hopmm.media.frame import Frame

_RAW_16_BIT = re.compile(';16[BLN]')  # as in Pillow's raw mode `RGB;16B`


def read_frame(picture: Any) -> Frame:
    """Makes a `Frame` from an image file, a PIL image, or a uint8 array in RGB or grey."""
    if isinstance(picture, Frame):
        return picture
    if isinstance(picture, np.ndarray):
        return _from_array(picture)
    if isinstance(picture, Image.Image):
        file = getattr(picture, 'filename', '')
        with decoder_errors(f'cannot read the image {file}: ' if file else ''):
            return _from_image(picture, file or 'an image')
    with _open(picture) as image:
        # Cameras' MPO files are photos with a preview as their second picture.
        if getattr(image, 'is_animated', False) and image.format != 'MPO':
            raise UserError('it holds several frames; save it as a GIF or an MP4')
        return _from_image(image, os.fspath(picture))


def count_pixels(picture: Any) -> int:
    """Counts the pixels of any input of `read_frame`, without decoding it."""
    if isinstance(picture, Frame):
        picture = picture.pixels
    if isinstance(picture, np.ndarray):
        return int(np.prod(picture.shape[:2]))
    if isinstance(picture, Image.Image):
        return picture.width * picture.height
    with _open(picture, streamed=True) as image:
        check_size(*image.size)
        return image.width * image.height


def read_shape(path: str) -> tuple[int, int]:
    """Returns an image's upright (height, width), from its header."""
    with _open(path, streamed=True) as image:
        return image.size if is_sideways(image) else image.size[::-1]


@contextmanager
def _open(path: Any, streamed: bool = False) -> Iterator[Image.Image]:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f'a frame is a path, a PIL image or an array, not {type(path).__name__}')
    with (
        decoder_errors(f'cannot read the image {path}: '),
        open_file(os.fspath(path), streamed) as file,
    ):
        try:
            image = Image.open(file)
        except UnidentifiedImageError as error:
            raise UserError('not a known image format') from error
        with image:
            yield image


def _from_image(image: Image.Image, name: str) -> Frame:
    check_size(*image.size)  # from the header, before any decoding
    if image.mode == 'F' or (image.mode == 'I' and image.format == 'TIFF'):
        raise UserError('32-bit pixels have no fixed range; save them with 8 or 16 bits')
    # Pillow decodes 16-bit colour to 8 bits. Only `tile` shows the true depth, before loading.
    if image.mode.startswith('I'):
        image = _with_8_bits(image, np.asarray(image), name)
    elif _RAW_16_BIT.search(str(getattr(image, 'tile', ''))):
        image = _with_8_bits(image, _read_16_bit_colour(image), name)
    return Frame(np.asarray(apply_exif_orientation(image, name).convert('RGB')))


def _read_16_bit_colour(image: Any) -> np.ndarray:
    import cv2

    image.fp.seek(0)
    content = np.frombuffer(image.fp.read(), np.uint8)
    high_bytes = np.asarray(image.convert('RGB'))
    if high_bytes.max() >= 64:  # over 14 bits, so the low bytes do not count
        return high_bytes.astype(np.uint16) << 8
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    values: Any = cv2.imdecode(content, flags)
    if values is None or not np.array_equal(values[..., ::-1] >> 8, high_bytes):
        raise UserError('its 16-bit colour cannot be decoded; save it as an RGB PNG')
    return values[..., ::-1]


def _with_8_bits(image: Image.Image, values: np.ndarray, name: str) -> Image.Image:
    """Scales by the least depth that holds the values, since no file states its sensor's."""
    depth = next((bits for bits in (8, 10, 12, 14) if values.max() < 2**bits), 16)
    if depth < 16:
        note(f'16-bit images whose values fit in {depth} bits, and are scaled to that range', name)
    scaled = Image.fromarray((values >> (depth - 8)).astype(np.uint8))
    scaled.info = image.info  # for its EXIF data
    return scaled


def _from_array(array: np.ndarray) -> Frame:
    is_picture = array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,)) and array.size
    if array.dtype != np.uint8 or not is_picture:
        raise UserError(
            f'a frame must be uint8 of shape (height, width, 3), not {array.dtype} {array.shape}'
        )
    return _from_image(Image.fromarray(array), 'an array')

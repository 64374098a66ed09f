"""From pixels as they are stored to pixels as a viewer shows them: upright, in standard range."""

from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageFilter

from hopmm.media.checks import note

_ORIENTATION = ExifTags.Base.Orientation
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_NEGLIGIBLE = np.sin(np.radians(1))  # FFmpeg also ignores a tilt of under a degree
_PQ, _HLG = 16, 18  # transfer characteristics in H.273
_WHITE = 170  # nits; this puts BT.2408's grey card and white surface where a camera would
_KNEE = 0.8  # the share of white above which highlights are compressed
_TABLE_SIZE = 52  # a node at every fifth of the 256 levels
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def apply_exif_orientation(image: Image.Image, name: str) -> Image.Image:
    """Turns an image upright by its EXIF orientation.

    `ImageOps.exif_transpose` is not used, as it rewrites the other tags and fails on a bad one.
    """
    image.load()  # which already turns a TIFF, and removes its tag
    try:
        transpose = _EXIF_TRANSPOSES.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # Pillow raises all kinds on damaged metadata
        note('images whose EXIF data is damaged, and which are not turned upright', name)
        return image
    return image if transpose is None else image.transpose(transpose)


def is_sideways(image: Image.Image) -> bool:
    """Whether turning it upright swaps its width and height. No pixel is decoded."""
    try:  # without the first test, a PNG would be decoded in search of its tags
        return 'exif' in image.info and image.getexif().get(_ORIENTATION) in range(5, 9)
    except Exception:  # as above
        return False


def apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Rotates and mirrors by FFmpeg's 3 x 3 matrix, which maps a stored (x, y, 1) to the screen."""
    linear = matrix[:2, :2].astype(float)
    if not np.linalg.det(linear):  # some cameras write zeros
        return pixels
    linear /= np.linalg.norm(linear, axis=0)  # without its scaling
    (a, b), (c, d) = linear
    if max(abs(b), abs(c)) < _NEGLIGIBLE:
        return pixels[:: int(np.sign(d)), :: int(np.sign(a))]
    if max(abs(a), abs(d)) < _NEGLIGIBLE:
        return pixels.swapaxes(0, 1)[:: int(np.sign(b)), :: int(np.sign(c))]
    # Any other angle turns about the centre and keeps the size, as in FFmpeg.
    image, to_stored = Image.fromarray(pixels), np.linalg.inv(linear).T
    centre = np.array(image.size) / 2
    affine = np.column_stack([to_stored, centre - to_stored @ centre]).ravel().tolist()
    return np.asarray(
        image.transform(image.size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    )


def tone_map(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """Maps HDR (BT.2100's PQ or HLG) to the BT.709 that models know. Others stay as they are."""
    if transfer not in (_PQ, _HLG):
        return pixels
    return np.asarray(Image.fromarray(pixels).filter(_lookup_table(transfer)))


@cache
def _lookup_table(transfer: int) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _TABLE_SIZE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing='ij')[::-1], axis=-1)
    nits = _pq_nits(signal) if transfer == _PQ else _hlg_nits(signal)
    light = (nits @ _BT2020_TO_BT709.T / _WHITE).clip(1e-9)
    peak = light.max(axis=-1, keepdims=True)  # one gain for all channels keeps a red light red
    shoulder = _KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))
    light *= np.where(peak > _KNEE, shoulder / peak, 1)
    return ImageFilter.Color3DLUT(_TABLE_SIZE, (light ** (1 / 2.4)).astype(np.float32))


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """The light from a display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * scene * (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2

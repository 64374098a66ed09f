"""From pixels as they are stored to pixels as a viewer shows them."""

import numpy as np
from PIL import ExifTags, Image

from hopmm.media.notes import note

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


def apply_exif_orientation(image: Image.Image, name: str) -> Image.Image:
    """Turns an image upright by its EXIF orientation.

    `ImageOps.exif_transpose` is not used, as it rewrites the other tags and fails on a bad one.
    """
    image.load()  # which already turns a TIFF, and removes its tag
    try:
        transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow raises all kinds on damaged metadata
        note('images whose EXIF data is damaged, and which are not turned upright', name)
        return image
    return image if transpose is None else image.transpose(transpose)


def is_sideways(image: Image.Image) -> bool:
    """Whether turning it upright swaps its width and height. No pixel is decoded."""
    try:  # without the first test, a PNG would be decoded in search of its tags
        return 'exif' in image.info and image.getexif().get(ExifTags.Base.Orientation) in range(
            5, 9
        )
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

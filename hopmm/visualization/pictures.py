"""Frames as labelled thumbnails, and figures as files.

No figure uses pyplot, which has global state and wants a screen.
"""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

from hopmm.errors import UserError
from hopmm.media.frame import Frame
from hopmm.utils.files import atomic_path

if TYPE_CHECKING:  # the HTML reports need no matplotlib
    from matplotlib.figure import Figure

_GAP, _LABEL_HEIGHT = 6, 22
_FORMATS = ('png', 'jpg', 'jpeg', 'pdf', 'svg')


def label_of(frame: Frame) -> str:
    time = None if frame.time is None else f'{frame.time:.2f} s'
    return ', '.join(part for part in (frame.camera, time) if part)


def captions_of(frames: Sequence[Frame], names: Sequence[str]) -> list[str]:
    """Each frame's file name, camera and time. `names` has one for each frame, or one video's."""
    names = [*names] * len(frames) if len(names) == 1 else names
    pairs = zip(names, map(label_of, frames), strict=True)
    return [', '.join(filter(None, pair)) for pair in pairs]


def base64_jpeg(frame: Frame, max_size: tuple[int, int]) -> str:
    """The frame, scaled down to fit (width, height), for a data URL."""
    picture, jpeg = Image.fromarray(frame.pixels), io.BytesIO()
    picture.thumbnail(max_size)
    picture.save(jpeg, 'JPEG', quality=65, optimize=True)
    return base64.b64encode(jpeg.getvalue()).decode()


def contact_sheet(
    pictures: Sequence[Image.Image], labels: Sequence[str], columns: int = 3
) -> Image.Image:
    """Pictures of one size in rows, each over its label."""
    width, height = pictures[0].width + _GAP, pictures[0].height + _LABEL_HEIGHT + _GAP
    rows = -(-len(pictures) // columns)
    sheet = Image.new('RGB', (min(columns, len(pictures)) * width - _GAP, rows * height), 'white')
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        x, y = index % columns * width, index // columns * height
        sheet.paste(picture, (x, y))
        draw.text((x + 2, y + picture.height + 3), label, fill='black', font=font)
    return sheet


def check_format(path: Path) -> str:
    if (kind := path.suffix.lower().lstrip('.')) not in _FORMATS:
        raise UserError(f'{path}: end the name in .png, .jpg, .pdf or .svg')
    return kind


def save_figure(figure: 'Figure', path: Path) -> None:
    with atomic_path(path) as draft:
        figure.savefig(draft, format=check_format(path))


def plain(text: str) -> str:
    """matplotlib would read what stands between dollar signs as a formula."""
    return text.replace('$', r'\$')

"""HTML pages that are one file. They have no script, and load nothing."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from PIL import Image

from hopmm.errors import UserError
from hopmm.files import atomic_path
from hopmm.media import Footage, VideoSampling
from hopmm.media.loading import read_footage
from hopmm.visualization.frames import label_of

_THUMBNAIL = (320, 240)


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = Environment(loader=PackageLoader('hopmm.visualization', '.'), autoescape=True)
    page = environment.get_template(template).stream(**values)
    with atomic_path(path) as draft:
        page.dump(str(draft), encoding='utf-8', errors='replace')


def thumbnails_of(footage: Footage, sampling: VideoSampling) -> dict[str, Any]:
    """The `clip` that frames.html shows."""
    try:
        frames = read_footage(footage, sampling)
    except UserError as error:  # the frames may be on another machine
        return {'fault': str(error)}
    thumbnails = []
    for frame in frames:
        picture, jpeg = Image.fromarray(frame.pixels), io.BytesIO()
        picture.thumbnail(_THUMBNAIL)
        picture.save(jpeg, 'JPEG', quality=70)
        thumbnails.append((base64.b64encode(jpeg.getvalue()).decode(), label_of(frame)))
    return {'thumbnails': thumbnails}

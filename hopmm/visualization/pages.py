"""HTML pages that are one file. They have no script, and load nothing."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from hopmm.errors import UserError
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.utils.files import atomic_path
from hopmm.visualization.frames import base64_jpeg, captions_of

_ENLARGED = (640, 480)  # each frame is embedded once, and a click shows it at this size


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
    captions = captions_of(frames, [Path(file).name for file in footage.files])
    jpegs = (base64_jpeg(frame, _ENLARGED) for frame in frames)
    return {'thumbnails': list(zip(jpegs, captions, strict=True))}

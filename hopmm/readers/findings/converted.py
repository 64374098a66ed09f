"""Other data sets' annotations in COCO's form, so that one index serves them all."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from hopmm.errors import UserError, first_line
from hopmm.readers.findings import values
from hopmm.readers.findings.coco import CocoIndex


class Picture(NamedTuple):
    """What a data set says about one image."""

    name: str
    """The image's path, or as much of its end as is known."""
    place: str = ''
    """Where its file lists it, such as `frame 3`."""
    objects: Sequence[dict] = ()
    """COCO annotations, with a `label` in place of the ids."""
    size: tuple[Any, Any] = (None, None)
    """Width and height. Without them, the frame's own are used."""
    drive: str | None = None
    moment: tuple[float, ...] = ()
    """Orders a drive's images. The cameras of one row share it."""
    camera: str = ''
    fps: int = 0
    """Frames a second, if objects have tracks. The moment is then the frame's number."""


class Converted(CocoIndex):
    def __init__(self, pictures: Sequence[Picture]) -> None:
        self.pictures = pictures
        images, annotations = [], []
        for number, picture in enumerate(pictures):
            width, height = picture.size
            images.append(
                {'id': number, 'file_name': picture.name, 'width': width, 'height': height}
            )
            for each in picture.objects:
                each.update(image_id=number, category_id=each['label'])
                annotations.append(each)
        labels = {each['label'] for each in annotations}
        categories = [{'id': label, 'name': label} for label in labels]
        super().__init__({'images': images, 'categories': categories}, annotations)


def as_bbox(corners: Any, name: str) -> list[float]:
    """Turns left, top, right and bottom into COCO's left, top, width and height."""
    left, top, right, bottom = box = values.as_corners(corners, name)
    values.as_box(box, math.inf, math.inf)  # checked now, while its line or row is known
    return [left, top, right - left, bottom - top]


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f'{place}: {error} is missing') from error
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        raise UserError(f'{place}: a value has the wrong form ({first_line(error)})') from error
    except UserError as error:
        raise UserError(f'{place}: {error}') from error

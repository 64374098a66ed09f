"""From a table's cell to each frame's findings, whichever form it gives them in."""

import json
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hopmm.errors import UserError, first_line
from hopmm.findings.cells import SUFFIXES, file_cells_in
from hopmm.findings.coco import BESIDE_RESULTS, CocoIndex
from hopmm.findings.finding import Finding
from hopmm.findings.folders import contents_of, files_for, version_of
from hopmm.findings.listed import as_entries, read_listed
from hopmm.findings.masks import shrink_map, split_label_map
from hopmm.findings.yolo import read_yolo
from hopmm.media.decoding import check_size, decoder_errors
from hopmm.media.frame import Frame
from hopmm.rows.text import read_text

_CLASSES = 'classes.txt'
_UNLABELLED = 255


class _Names(NamedTuple):
    classes: Sequence[str] | None
    are_needed: bool

    def for_file(self, path: str) -> Callable[[int], str]:
        beside, classes = Path(path).with_name(_CLASSES), self.classes or ()
        if not classes and beside.is_file():
            classes = _read_classes(beside, version_of(beside))

        def name_of(number: int) -> str:
            if 0 <= number < len(classes) and classes[number]:
                return classes[number]
            if not classes and not self.are_needed:
                return f'class {number}'
            raise UserError(
                f'class {number} has no name; list the names in {beside}, one a line from class 0, '
                "or as the source's `classes`"
            )

        return name_of


def read_cell(
    cell: Any,
    frames: Sequence[Frame],
    classes: Sequence[str] | None = None,
    needs_names: bool = True,
) -> list[list[Finding]]:
    """Each frame's findings.

    Args:
        cell: A list of findings or its text; or `FileCell`s, which name files or a folder.
        classes: The labels by number, for YOLO files and label maps. By default they are the lines
            of `classes.txt` beside them.
        needs_names: If false, a class with no name is `class N`.
    """
    if files := file_cells_in(cell):
        if isinstance(cell, list) and len(files) < len(cell):
            raise UserError(f'{cell!r:.70} must name a {" or ".join(SUFFIXES)} file for each frame')
        require_files(cell)
        paths = [path for each in files for path in each.paths]
        return _read_files(paths, files[0].images, frames, _Names(classes, needs_names))
    return read_listed(as_entries(cell), frames, classes)


def require_files(cell: Any) -> None:
    for path in (path for each in file_cells_in(cell) for path in each.paths):
        if not os.path.exists(path):
            raise UserError(f"no {path}; relative paths start at media_root, or the table's folder")


def _read_files(
    paths: list[str], images: Sequence[str], frames: Sequence[Frame], names: _Names
) -> list[list[Finding]]:
    if len(paths) == 1 and os.path.isdir(paths[0]):
        found = files_for(paths[0], _named(images, frames, paths[0]))
    elif len(paths) == len(frames):
        found = list(paths)
    elif len(paths) == 1 and paths[0].lower().endswith('.json'):
        return _read_file(paths[0], images, frames, names)
    else:
        raise UserError(f'{len(paths)} file(s) of findings for {len(frames)} frames; name a folder')
    return [
        _read_file(path, images[n : n + 1], frames[n : n + 1], names)[0] if path else []
        for n, path in enumerate(found)
    ]


def _read_file(
    path: str, images: Sequence[str], frames: Sequence[Frame], names: _Names
) -> list[list[Finding]]:
    """Reads one file of findings. Only a JSON file can cover several frames."""
    suffix = Path(path).suffix.lower()
    try:
        if suffix == '.txt':
            neighbours = contents_of(os.path.dirname(path) or '.').yolo_lines
            return [read_yolo(read_text(Path(path)), names.for_file(path), neighbours)]
        if suffix == '.png':
            return [_read_label_map(path, names.for_file(path))]
        document = _open_json(path, version_of(path))
        if not isinstance(document, CocoIndex):
            return read_listed(document, frames, names.classes)
        return document.findings_of(_named(images, frames, 'it'), frames)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        cause = f'{error} is missing' if isinstance(error, KeyError) else first_line(error)
        raise UserError(f'{path}: neither COCO JSON nor a list of findings ({cause})') from error
    except (UserError, OSError, ValueError, RecursionError) as error:
        raise UserError(f'{path}: {first_line(error).removeprefix(f"{path}: ")}') from error


@lru_cache(maxsize=8)  # one COCO file serves a whole table
def _open_json(path: str, version: tuple) -> CocoIndex | list:
    document = json.loads(read_text(Path(path)))
    if not isinstance(document, list):
        return CocoIndex(document, document['annotations'])
    if not (document and isinstance(document[0], dict) and 'image_id' in document[0]):
        return document
    if not (beside := Path(path).with_name(BESIDE_RESULTS)).is_file():
        raise UserError(
            f'COCO results name no image or category; copy the file that does to {beside}'
        )
    return CocoIndex(json.loads(read_text(beside)), document)


def _read_label_map(path: str, name_of: Callable[[int], str]) -> list[Finding]:
    with decoder_errors(), Image.open(path) as image:
        check_size(*image.size)
        if len(image.getbands()) > 1:
            raise UserError(f'a label map holds one class number a pixel, and this is {image.mode}')
        labels = shrink_map(np.asarray(image).astype(np.int32))
    return split_label_map(labels, lambda n: None if n == _UNLABELLED else name_of(n))


def _named(images: Sequence[str], frames: Sequence[Frame], where: str) -> Sequence[str]:
    if len(images) != len(frames):
        raise UserError(
            f"{where} is searched by the images' names, and these frames have none; for a video, "
            'give a list of findings, each with its "time"'
        )
    return images


@lru_cache(maxsize=256)
def _read_classes(path: Path, version: tuple) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines()]

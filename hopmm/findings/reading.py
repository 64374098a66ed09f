"""From a table's cell to each frame's findings, whichever form it gives them in."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hopmm.errors import UserError, first_line
from hopmm.findings.cells import SUFFIXES, FileCell, file_cells_in
from hopmm.findings.coco import BESIDE_RESULTS, CocoIndex
from hopmm.findings.finding import Finding
from hopmm.findings.folders import contents_of, files_for, place_for
from hopmm.findings.listed import as_entries, read_listed
from hopmm.findings.masks import shrink_map, split_label_map
from hopmm.findings.yolo import read_yolo
from hopmm.media.archives import cache_key, file_version
from hopmm.media.decoding import check_size, decoder_errors
from hopmm.media.frame import Frame
from hopmm.rows.text import read_text

_CLASSES = 'classes.txt'
_UNLABELLED = 255
_WRONG_LAYOUT = KeyError, TypeError, AttributeError, IndexError


class _Names(NamedTuple):
    classes: Sequence[str] | None
    are_needed: bool

    def for_file(self, path: str) -> Callable[[int], str]:
        beside, classes = Path(path).with_name(_CLASSES), self.classes or ()
        if not classes and beside.is_file():
            classes = _read_classes(beside, cache_key(beside))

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


def files_read_for(cell: FileCell) -> Iterator[tuple[str, Sequence[str]]]:
    """Yields each file that decides a cell's findings, with the images that it is searched for."""
    is_one_each = len(cell.paths) == len(cell.images)
    for number, named in enumerate(cell.paths):
        images = cell.images[number : number + 1] if is_one_each else cell.images
        files = [(named, images)]
        if os.path.isdir(named):
            with suppress(UserError, OSError):  # reading the findings reports it
                files = [(place_for(named, image), (image,)) for image in images]
        for path, own in files:
            yield path, own
            name = BESIDE_RESULTS if path.lower().endswith('.json') else _CLASSES
            if os.path.isfile(path) and (beside := Path(path).with_name(name)).is_file():
                yield str(beside), own


def version_of_findings(cell: FileCell) -> list:
    """Returns a key that changes with the cell's findings, and not with other rows' findings."""

    def version(path: str, images: Sequence[str]) -> Any:
        # Only a file that other images may share is opened.
        is_shared = path.lower().endswith('.json') and images
        if is_shared and Path(path).stem != Path(images[0]).stem:
            with suppress(UserError, OSError):
                if index := _coco_in(path, _json_key(path)):
                    return list(map(index.entries_for, images))
        return file_version(path)

    return [version(*each) for each in files_read_for(cell)]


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
        document = _open_json(path, _json_key(path))
        if not isinstance(document, CocoIndex):
            return read_listed(document, frames, names.classes)
        return document.findings_of(_named(images, frames, 'it'), frames)
    except _WRONG_LAYOUT as error:
        cause = f'{error} is missing' if isinstance(error, KeyError) else first_line(error)
        raise UserError(f'{path}: neither COCO JSON nor a list of findings ({cause})') from error
    except (UserError, OSError, ValueError, RecursionError) as error:
        raise UserError(f'{path}: {first_line(error).removeprefix(f"{path}: ")}') from error


def _json_key(path: str) -> tuple:
    return cache_key(path), file_version(os.path.join(os.path.dirname(path), BESIDE_RESULTS))


@lru_cache(maxsize=8)  # so that a broken file is not parsed again for every row
def _coco_in(path: str, version: tuple) -> CocoIndex | None:
    with suppress(UserError, ValueError, RecursionError, *_WRONG_LAYOUT):
        if isinstance(document := _open_json(path, version), CocoIndex):
            return document
    return None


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

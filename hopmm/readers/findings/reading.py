"""From a table's cell to each frame's findings, whichever form it gives them in."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hopmm.errors import UserError, first_line
from hopmm.media.archives import cache_key, file_version
from hopmm.media.checks import check_size, decoder_errors
from hopmm.media.frame import Frame
from hopmm.readers.findings.cells import (
    SUFFIXES,
    ClassNames,
    FileCell,
    file_cells_in,
    files_for,
    holds_yolo,
    names_file_for,
)
from hopmm.readers.findings.coco import BESIDE_RESULTS, CocoIndex, ImageIndex
from hopmm.readers.findings.finding import Finding, Found
from hopmm.readers.findings.info_files import read_infos, read_pickle
from hopmm.readers.findings.kitti import OPENS_OBJECTS, OPENS_SEQUENCE, KittiSequence, read_objects
from hopmm.readers.findings.listed import as_entries, read_listed
from hopmm.readers.findings.masks import IGNORED, shrink_map, split_label_map
from hopmm.readers.findings.scalabel import read_scalabel, scalabel_frames
from hopmm.readers.findings.yolo import habits_in, read_yolo
from hopmm.readers.rows.text import read_text


def read_cell(
    cell: Any, frames: Sequence[Frame], names: ClassNames, gap: Found = None
) -> list[Found]:
    """Returns each frame's findings, or None for a frame that no file or time covers.

    Args:
        cell: A list of findings or its text; or `FileCell`s, which name files or a folder.
        names: Where the names of numbered classes come from.
        gap: The result for a frame that a list or a folder of YOLO files passes over.
    """
    if not (files := file_cells_in(cell)):
        return read_listed(as_entries(cell), frames, names.for_file(None), gap)
    if isinstance(cell, list) and len(files) < len(cell):
        raise UserError(f'{cell!r:.70} must name a {" or ".join(SUFFIXES)} file for each frame')
    require_files(cell)
    paths, images = [path for each in files for path in each.paths], files[0].images
    names = names._replace(file=files[0].names_file)
    if len(paths) == 1 and os.path.isdir(paths[0]):
        found = files_for(paths[0], _named(images, frames, paths[0]))
    elif len(paths) == len(frames):
        found = list(paths)
    elif len(paths) == 1 and is_document(paths[0]):
        return _read_file(paths[0], images, frames, names, gap)
    else:
        raise UserError(f'{len(paths)} file(s) of findings for {len(frames)} frames; name a folder')
    return [
        _read_file(path, images[n : n + 1], frames[n : n + 1], names, gap)[0]
        if path
        else (gap if gap is None or holds_yolo(paths[0], images[n]) else None)
        for n, path in enumerate(found)
    ]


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
                found = zip(files_for(named, images), images, strict=True)
                files = [(file or f'{named}/{Path(x).stem}.txt', (x,)) for file, x in found]
        for path, own in files:
            yield path, own
            if not os.path.isfile(path):
                continue
            listing = Path(path).with_name(BESIDE_RESULTS)
            if path.lower().endswith('.json') and listing.is_file():
                yield str(listing), own
            if names := cell.names_file or names_file_for(path):
                yield str(names), own


def version_of_findings(cell: FileCell) -> list:
    """Returns a key that changes with the cell's findings, and not with other rows' findings."""

    def version(path: str, images: Sequence[str]) -> Any:
        if may_be_shared(path, images):
            with suppress(UserError, OSError):
                if isinstance(index := open_document(path), ImageIndex):
                    return list(map(index.entries_for, images))
        return file_version(path)

    return [version(*each) for each in files_read_for(cell)]


def may_be_shared(path: str, images: Sequence[str]) -> bool:
    """Whether other images may share a file. One that is named as its image is not opened."""
    return bool(images) and Path(path).stem != Path(images[0]).stem and is_document(path)


def is_document(path: str) -> bool:
    """Whether a file is of a kind that can cover several frames."""
    if path.lower().endswith('.txt'):
        with suppress(UserError, OSError):  # reading the findings reports it
            return _is_sequence(path, cache_key(path))
    return path.lower().endswith(('.json', '.pkl'))


@lru_cache(maxsize=256)
def _is_sequence(path: str, version: tuple) -> bool:
    return bool(OPENS_SEQUENCE.match(read_text(Path(path))))


def open_document(path: str) -> ImageIndex | list:
    """Opens a file as an index of its images, or as a list of findings."""
    beside = file_version(os.path.join(os.path.dirname(path), BESIDE_RESULTS))
    if isinstance(document := _open_once(path, (cache_key(path), beside)), str):
        raise UserError(document)
    return document


@lru_cache(maxsize=8)  # one COCO file serves a whole table
def _open_once(path: str, version: tuple) -> ImageIndex | list | str:
    """Returns an error as its text, so that a broken file is not parsed again for every row."""
    try:
        with _errors_in(path):
            return _parse(Path(path))
    except UserError as error:
        return str(error)


def _parse(path: Path) -> ImageIndex | list:
    if path.suffix.lower() == '.pkl':
        return read_infos(read_pickle(path))
    if path.suffix.lower() == '.txt':
        return KittiSequence(read_text(path), path.stem)
    if frames := scalabel_frames(document := json.loads(read_text(path))):
        return read_scalabel(frames)
    if isinstance(document, dict) and 'bboxes' in document:
        rows = zip(document['labels'], document['scores'], document['bboxes'], strict=True)
        return [{'label': label, 'score': score, 'box': box} for label, score, box in rows]
    if not isinstance(document, list):
        return CocoIndex(document, document['annotations'], path.stem)
    if not (document and isinstance(document[0], dict) and 'image_id' in document[0]):
        return document
    if not (beside := path.with_name(BESIDE_RESULTS)).is_file():
        raise UserError(
            f'COCO results name no image or category; copy the file that does to {beside}'
        )
    return CocoIndex(json.loads(read_text(beside)), document, path.stem)


def _read_file(
    path: str, images: Sequence[str], frames: Sequence[Frame], names: ClassNames, gap: Found
) -> list[Found]:
    """Reads one file of findings. Only a document can cover several frames."""
    name_of = names.for_file(path)
    with _errors_in(path):
        if path.lower().endswith('.txt') and not is_document(path):
            if OPENS_OBJECTS.match(text := read_text(Path(path))):
                return [read_objects(text, frames[0])]
            return [read_yolo(text, name_of, habits_in(os.path.dirname(path) or '.'))]
        if path.lower().endswith('.png'):
            return [_read_label_map(path, name_of)]
        if isinstance(document := open_document(path), ImageIndex):
            return document.findings_of(_named(images, frames, 'it'), frames)
        return read_listed(document, frames, name_of, gap)


@contextmanager
def _errors_in(path: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        cause = f'{error} is missing' if isinstance(error, KeyError) else first_line(error)
        raise UserError(f'{path}: neither COCO JSON nor a list of findings ({cause})') from error
    except (UserError, OSError, ValueError, RecursionError) as error:
        raise UserError(f'{path}: {first_line(error).removeprefix(f"{path}: ")}') from error


def _read_label_map(path: str, name_of: Callable[[int], str]) -> list[Finding]:
    with decoder_errors(), Image.open(path) as image:
        check_size(*image.size)
        if len(image.getbands()) > 1:
            raise UserError(f'a label map holds one class number a pixel, and this is {image.mode}')
        labels = shrink_map(np.asarray(image).astype(np.int32))
    return split_label_map(labels, lambda n: None if n == IGNORED else name_of(n))


def _named(images: Sequence[str], frames: Sequence[Frame], where: str) -> Sequence[str]:
    if len(images) != len(frames):
        raise UserError(
            f"{where} is searched by the images' names, and these frames have none; for a video, "
            'give a list of findings, each with its "time"'
        )
    return images

"""Finds an image's file in a folder of findings."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from hopmm.errors import UserError
from hopmm.findings.yolo import is_yolo
from hopmm.media.archives import cache_key

_SAMPLED = 50  # text files of a folder, to tell whether they are YOLO's


class Contents(NamedTuple):
    suffixes: list[str]
    """The extensions of the folder's findings files."""
    yolo_lines: str
    """The lines of a sample of its YOLO files."""


def files_for(folder: str, images: Sequence[str]) -> list[str | None]:
    """Returns each image's file, or None if it has no YOLO file, which means no detections."""
    stems = [_stem_for(folder, image) for image in images]
    if len(set(stems)) < len(set(images)):
        raise UserError(
            f"two of the frames have one name; give {folder} subfolders named as the images' are"
        )
    return list(map(_file_at, stems))


def place_for(folder: str, image: str) -> str:
    """Returns the image's file, or where a YOLO file for it would be."""
    stem = _stem_for(folder, image)
    return _file_at(stem) or f'{stem}.txt'


def contents_of(folder: str) -> Contents:
    return _survey(folder, cache_key(folder))


def _stem_for(folder: str, image: str) -> str:
    """Looks in the deepest subfolder that mirrors the image's, such as `labels/front`."""
    parents = Path(os.path.abspath(image)).parent.parts[1:]
    nested = (os.path.join(folder, *parents[start:]) for start in range(len(parents)))
    return os.path.join(next(filter(os.path.isdir, nested), folder), Path(image).stem)


def _file_at(stem: str) -> str | None:
    suffixes = contents_of(os.path.dirname(stem)).suffixes
    found = [stem + suffix for suffix in suffixes if os.path.isfile(stem + suffix)]
    if len(found) > 1:
        raise UserError(f'{" and ".join(found)} are both there; keep one kind in a folder')
    if not found and '.txt' not in suffixes:
        raise UserError(f'no file {stem}{" or ".join(suffixes or [".json, .txt or .png"])}')
    return next(iter(found), None)


@lru_cache(maxsize=256)
def _survey(folder: str, version: tuple) -> Contents:
    files = sorted(path for path in Path(folder).iterdir() if not path.name.startswith('.'))
    texts = [path for path in files if path.suffix == '.txt'][:_SAMPLED]
    yolo = list(filter(is_yolo, (path.read_text('utf-8-sig', 'replace') for path in texts)))
    present = {path.suffix for path in files}
    # Many tools keep YOLO's files beside the images, so PNGs there are no label maps.
    suffixes = {'.json': '.json' in present, '.txt': yolo, '.png': '.png' in present and not yolo}
    return Contents([suffix for suffix, holds in suffixes.items() if holds], '\n'.join(yolo))

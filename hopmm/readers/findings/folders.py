"""Finds an image's file in a folder of findings."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from unicodedata import normalize

from hopmm.errors import UserError
from hopmm.media.archives import cache_key
from hopmm.readers.findings.cells import SUFFIXES

_OF_ONE_IMAGE = tuple(suffix for suffix in SUFFIXES if suffix != '.pkl')


def files_for(folder: str, images: Sequence[str]) -> list[str | None]:
    """Returns each image's file, or None if it has none."""
    folders = [_subfolder_for(folder, image) for image in images]
    if len(set(zip(folders, map(_stem_of, images), strict=True))) < len(set(images)):
        raise UserError(
            f"two of the frames have one name; give {folder} subfolders named as the images' are"
        )
    return list(map(_file_for, folders, images))


def holds_yolo(folder: str, image: str) -> bool:
    """Whether the folder that would have an image's file has text files for others."""
    folder = _subfolder_for(folder, image)
    names = chain.from_iterable(_names_by_stem(folder, cache_key(folder)).values())
    return any(name.endswith('.txt') and name != 'classes.txt' for name in names)


def _subfolder_for(folder: str, image: str) -> str:
    """Returns the deepest subfolder that mirrors the image's, such as `labels/front`."""
    parents = Path(os.path.abspath(image)).parent.parts[1:]
    nested = (os.path.join(folder, *parents[start:]) for start in range(len(parents)))
    return next(filter(os.path.isdir, nested), folder)


def _file_for(folder: str, image: str) -> str | None:
    names = _names_by_stem(folder, cache_key(folder)).get(_stem_of(image), ())
    found = [os.path.join(folder, name) for name in names]
    # Many tools keep their files beside the image or a copy of it, which is then no label map.
    own = os.path.join(folder, os.path.basename(image))
    if own in found and (len(found) > 1 or os.path.realpath(own) == os.path.realpath(image)):
        found.remove(own)
    if len(found) > 1:
        raise UserError(f'{" and ".join(found)} are both there; keep one kind in a folder')
    return next(iter(found), None)


@lru_cache(maxsize=256)
def _names_by_stem(folder: str, version: tuple) -> Mapping[str, list[str]]:
    names = defaultdict(list)
    for name in sorted(os.listdir(folder)):
        if name.lower().endswith(_OF_ONE_IMAGE):
            names[_stem_of(name)].append(name)
    return names


def _stem_of(path: str) -> str:
    return normalize('NFC', os.path.splitext(os.path.basename(path))[0])  # macOS splits accents

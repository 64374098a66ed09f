"""The clips of an annotated data set, as it comes: COCO, YOLO, KITTI, BDD100K or an info file."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import UserError
from hopmm.media.footage import Footage
from hopmm.readers.findings.cells import FileCell
from hopmm.readers.findings.layouts import Entry, find_entries

_ROBOFLOW = re.compile(r'_[a-zA-Z]+\.rf\.\w+$')  # follows the name of each copy of a frame
_NUMBER = re.compile(r'(\d+)')
_CAMERA = re.compile(r'(?i)cam(era)?([_-]\w+|\d+)|((front|rear|back|side|left|right)[_-]?)+')


class AnnotatedClip(NamedTuple):
    footage: Footage
    """The paths of the images, with `cameras` and `times` where they are known."""
    cell: Any
    """What `read_cell` takes."""
    drive: str | None
    origin: str
    """For errors, such as `instances.json, image 17`."""


def list_clips(source: Path, media_root: str | None = None) -> list[AnnotatedClip] | None:
    """Lists a data set's clips, in time order within each drive. No image is opened.

    Each image is a clip. So are the cameras of one moment and, where objects have tracks, two
    frames one second apart, once a second.

    Args:
        source: A file of annotations, YOLO's `data.yaml`, or a data set's or a split's folder.
        media_root: Where the images are, if not where the data set's layout puts them.

    Returns:
        The clips, or None if the source is no data set, as for a table or raw footage.
    """
    root = Path(os.path.abspath(media_root)) if media_root else None
    try:
        entries = find_entries(Path(os.path.abspath(source)), root)
    except OSError as error:
        raise UserError(f'{error.filename or source}: {error.strerror}') from error
    if entries is None:
        return None
    paths = [each.picture.name for each in entries]
    unnamed = [each.picture.name for each in entries if not each.picture.drive]
    guesses = iter(guess_drives(unnamed, '/'.join(Path(os.path.abspath(source)).parts[-2:])))
    drives = _shared([each.picture.drive or next(guesses) for each in entries], paths)
    by_drive: dict[str | None, list[Entry]] = {}
    for drive, entry in zip(drives, entries, strict=True):
        by_drive.setdefault(drive, []).append(entry)
    names_cameras = len({each.picture.camera for each in entries}) > 1
    return [
        _clip(shown, times, drive, names_cameras)
        for drive, own in by_drive.items()
        for shown, times in _views(sorted(own, key=_time_order))
    ]


def guess_drives(paths: Sequence[str], source: str) -> list[str | None]:
    """Names each file's drive: its subfolder if there are several, or else its name's start.

    A drive that would hold one file alone is None. Files that are only numbered are one drive,
    which is named for their `source`, so that it differs from another split's.

    Examples:
        >>> from hopmm.readers.findings.data_sets import guess_drives
        >>> guess_drives(['0001TP_006690.png', '0001TP_006720.png', 'other.png'], 'train')
        ['0001TP', '0001TP', None]
    """
    folders = {name: _without_cameras(name) for name in set(map(os.path.dirname, paths))}
    if len(set(folders.values())) > 1:
        root = os.path.commonpath(list(folders.values()))
        names = [folders[os.path.dirname(path)][len(root) :].lstrip('/') for path in paths]
    else:
        names = list(map(_before_the_number, paths))
    return _shared([name or source for name in names], paths)


def _camera_of(path: str) -> str:
    """Finds a camera's name in a file's folder, or in its name as nuScenes writes it."""
    folder, name = os.path.split(path)
    return next(filter(_CAMERA.fullmatch, [os.path.basename(folder), *name.split('__')[1:-1]]), '')


def _without_cameras(folder: str) -> str:
    return '/'.join(x for x in os.path.abspath(folder).split('/') if not _CAMERA.fullmatch(x))


def _before_the_number(path: str) -> str:
    """The longest number in a file's name is taken to count the frames."""
    stem = _ROBOFLOW.sub('', os.path.splitext(os.path.basename(path))[0])
    number = max(_NUMBER.finditer(stem), key=lambda match: len(match[0]), default=None)
    start = stem[: number.start() if number else None].partition('__')[0].rstrip('_-. ')
    return '' if start.lower() in ('frame', 'image', 'img') else start


def _shared(drives: Sequence[str | None], paths: Sequence[str]) -> list[str | None]:
    counts = Counter(drive for drive, _ in set(zip(drives, paths, strict=True)))
    return [drive if counts[drive] > 1 else None for drive in drives]


def _time_order(entry: Entry) -> tuple:
    """Frame 9 comes before frame 10, and a row's cameras keep their order."""
    parts = [] if entry.picture.camera else _NUMBER.split(entry.picture.name)
    return entry.picture.moment, [int(x) if n % 2 else x for n, x in enumerate(parts)]


def _views(entries: Sequence[Entry]) -> Iterator[tuple[list[Entry], tuple[float, ...]]]:
    """Yields the images and the times of each clip of one drive."""
    starts: dict[tuple, Entry] = {}  # by the frame that is one second later
    for _, group in groupby(entries, lambda each: each.picture.moment):
        row = list(group)
        for entry in row:
            yield [entry], ()
            if fps := entry.picture.fps:
                video, frame = (entry.labels, entry.picture.drive), entry.picture.moment[0]
                if start := starts.get((video, frame)):
                    yield [start, entry], (0.0, 1.0)
                if (frame - starts.setdefault(video, entry).picture.moment[0]) % fps == 0:
                    starts[video, frame + fps] = entry
        if len(row) > 1 and row[0].picture.camera:
            yield row, ()


def _clip(
    entries: Sequence[Entry], times: tuple[float, ...], drive: str | None, names_cameras: bool
) -> AnnotatedClip:
    first, images = entries[0], tuple(each.picture.name for each in entries)
    cameras = tuple(each.picture.camera for each in entries) if names_cameras else ()
    if not first.picture.camera and (guess := _camera_of(images[0])):
        cameras = (guess,) * len(images)
    cell = FileCell(first.labels)
    cell.paths, cell.images, cell.names_file = (first.labels,), images, first.names_file
    origin = ', '.join(filter(None, [first.labels, first.picture.place]))
    return AnnotatedClip(Footage(images, times=times, cameras=cameras), cell, drive, origin)

"""Groups an annotated data set's images into drives and clips."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from hopmm.errors import UserError
from hopmm.media.footage import Footage
from hopmm.readers.findings.cells import FINDINGS, FileCell
from hopmm.readers.findings.coco import Picture
from hopmm.readers.findings.pictures import find_pictures
from hopmm.readers.groups import natural_order
from hopmm.readers.record import Record

_ROBOFLOW = re.compile(r'_[a-zA-Z]+\.rf\.\w+$')  # follows the name of each copy of a frame
_CAMERA = re.compile(r'(?i)cam(era)?([_-]\w+|\d+)|((front|rear|back|side|left|right)[_-]?)+')


def list_clips(source: Path, media_root: str | None = None) -> list[Record] | None:
    """Lists a data set's clips, in time order within each drive. No image is opened.

    Each image is a clip. So are the cameras of one moment and, where objects have tracks, two
    frames one second apart, once a second.

    Args:
        source: A file of annotations, YOLO's `data.yaml`, or a data set's or a split's folder.
        media_root: Where the images are, if not where the data set usually has them.

    Returns:
        A record without a question for each clip, with its cell as the field `findings`. None if
        the source is no data set, as for a table or raw footage.
    """
    root = Path(os.path.abspath(media_root)) if media_root else None
    try:
        pictures = find_pictures(Path(os.path.abspath(source)), root)
    except OSError as error:
        raise UserError(f'{error.filename or source}: {error.strerror}') from error
    if pictures is None:
        return None
    paths = [each.name for each in pictures]
    unnamed = [each.name for each in pictures if not each.drive]
    guesses = iter(guess_drives(unnamed, '/'.join(Path(os.path.abspath(source)).parts[-2:])))
    drives = _shared([each.drive or next(guesses) for each in pictures], paths)
    by_drive: dict[str | None, list[Picture]] = {}
    for drive, picture in zip(drives, pictures, strict=True):
        by_drive.setdefault(drive, []).append(picture)
    names_cameras = len({each.camera for each in pictures}) > 1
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
    number = max(re.finditer(r'\d+', stem), key=lambda match: len(match[0]), default=None)
    start = stem[: number.start() if number else None].partition('__')[0].rstrip('_-. ')
    return '' if start.lower() in ('frame', 'image', 'img') else start


def _shared(drives: Sequence[str | None], paths: Sequence[str]) -> list[str | None]:
    counts = Counter(drive for drive, _ in set(zip(drives, paths, strict=True)))
    return [drive if counts[drive] > 1 else None for drive in drives]


def _time_order(picture: Picture) -> tuple:
    """Frame 9 comes before frame 10, and a row's cameras keep their order."""
    return picture.moment, [] if picture.camera else natural_order(picture.name)[0]


def _views(pictures: Sequence[Picture]) -> Iterator[tuple[list[Picture], tuple[float, ...]]]:
    """Yields the images and the times of each clip of one drive."""
    starts: dict[tuple, Picture] = {}  # by the frame that is one second later
    for _, group in groupby(pictures, lambda each: each.moment):
        row = list(group)
        for picture in row:
            yield [picture], ()
            if fps := picture.fps:
                video, frame = (picture.labels, picture.drive), picture.moment[0]
                if start := starts.get((video, frame)):
                    yield [start, picture], (0.0, 1.0)
                if (frame - starts.setdefault(video, picture).moment[0]) % fps == 0:
                    starts[video, frame + fps] = picture
        if len(row) > 1 and row[0].camera:
            yield row, ()


def _clip(
    pictures: Sequence[Picture], times: tuple[float, ...], drive: str | None, names_cameras: bool
) -> Record:
    first, images = pictures[0], tuple(each.name for each in pictures)
    cameras = tuple(each.camera for each in pictures) if names_cameras else ()
    if not first.camera and (guess := _camera_of(images[0])):
        cameras = (guess,) * len(images)
    cell = FileCell(first.labels)
    cell.paths, cell.images, cell.names_file = (first.labels,), images, first.names_file
    origin = ', '.join(filter(None, [first.labels, first.place]))
    footage = Footage(images, times=times, cameras=cameras)
    return Record('', origin, footage, '', [], drive=drive, fields={FINDINGS: cell})

"""The clips of an annotated data set, as it comes: COCO, YOLO, KITTI, BDD100K or an info file."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hopmm.errors import UserError
from hopmm.media.footage import Footage, is_image
from hopmm.readers.findings.cells import FileCell, names_file_for
from hopmm.readers.findings.coco import CocoIndex, Converted, Picture
from hopmm.readers.findings.info_files import folder_of
from hopmm.readers.findings.reading import is_document, open_document
from hopmm.readers.findings.scalabel import scalabel_frames
from hopmm.readers.rows.text import read_text

_ROBOFLOW = re.compile(r'_[a-zA-Z]+\.rf\.\w+$')  # follows the name of each copy of a frame
_NUMBER = re.compile(r'(\d+)')
_CAMERA = re.compile(r'(?i)cam(era)?([_-]\w+|\d+)|((front|rear|back|side|left|right)[_-]?)+')
# Paths from a root to an image, the most particular first.
_COCO = ('{split}/{name}', 'images/{split}/{name}', '{name}', 'images/{name}')
_BDD100K = (
    *('images/100k/{split}/{name}', 'images/10k/{split}/{name}'),
    *('images/track/{split}/{drive}/{base}', 'images/seg_track_20/{split}/{drive}/{base}'),
    *('{split}/{drive}/{base}', '{drive}/{base}', *_COCO),
)
_INFOS = (
    *('samples/{camera}/{base}', 'training/{folder}/{base}', '{folder}/{base}'),
    *('{camera}/{base}', '{name}'),
)
_KITTI_OBJECTS = ('image_2/{name}', 'training/image_2/{name}', '{name}')
_KITTI_TRACKS = ('image_02/{drive}/{name}', 'training/image_02/{drive}/{name}', '{drive}/{name}')
_SAMPLED = 20  # images, by which a root is known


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


class Entry(NamedTuple):
    """An image of a data set. Once it is found, `picture.name` is its whole path."""

    picture: Picture
    labels: str
    """The file or folder that has its annotations."""
    names_file: Path | None = None


def find_entries(source: Path, media_root: Path | None) -> list[Entry] | None:
    """Returns a data set's images, or None if the source is no data set. Paths are absolute."""
    if source.suffix.lower() in ('.yaml', '.yml') and source.is_file():
        return _yolo_training_split(source, media_root)
    if not source.is_dir():
        return _in_documents([source], media_root) if source.is_file() else None
    for folder in (source / 'training', source):
        for labels in (folder / 'label_2', folder / 'label_02'):
            if labels.is_dir():
                return find_entries(labels, media_root)
    for name in ('data.yaml', 'dataset.yaml'):
        if (source / name).is_file():
            return _yolo_training_split(source / name, media_root)
    texts = _files_in(source, '.txt')
    if source.name == 'label_2':
        entries = [Entry(Picture(file.stem), str(file)) for file in texts]
        return _locate(source, entries, [media_root or source.parent], _as_images(_KITTI_OBJECTS))
    if source.name == 'label_02' and not (texts and is_document(str(texts[0]))):
        raise UserError(f"{texts[0] if texts else source} has no lines of KITTI's tracking")
    return (
        _in_documents(texts, media_root)
        or _yolo_split(source)
        or _in_documents(_files_in(source, '.json'), media_root)
    )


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


def _in_documents(files: Sequence[Path], media_root: Path | None) -> list[Entry] | None:
    """Lists one file that covers many images, or a folder's files, of one video each."""
    entries: list[Entry] = []
    for file in files:
        if (index := _open_data_set(file)) is None and file == files[0]:
            return None
        if index is None or (len(files) > 1 and not isinstance(index, Converted)):
            raise UserError(
                f'{file} has no frames of BDD100K or KITTI; name one file, not its folder'
            )
        pictures = index.pictures if isinstance(index, Converted) else _coco_pictures(index, file)
        entries += [Entry(each._replace(objects=()), str(file)) for each in pictures]
    if not files:
        return None
    patterns: Sequence[str]
    if file.suffix.lower() == '.txt':
        depth, patterns = 2, _as_images([*_KITTI_TRACKS, *['{name}'] * (len(files) == 1)])
    elif file.suffix.lower() == '.pkl':
        depth, patterns = 1, _INFOS
    else:
        depth, patterns = (5, _BDD100K) if isinstance(index, Converted) else (2, _COCO)
    roots = [media_root] if media_root else file.parents[:depth]
    return _locate(file.parent if files[1:] else file, entries, roots, patterns)


def _open_data_set(file: Path) -> CocoIndex | None:
    try:
        document = open_document(str(file)) if is_document(str(file)) else None
    except UserError:
        if file.suffix.lower() == '.json' and not _is_meant_as_data_set(file):
            return None  # the reader of tables says what is wrong with it, if anything is
        raise
    return document if isinstance(document, CocoIndex) else None


def _is_meant_as_data_set(file: Path) -> bool:
    text = read_text(file)
    with suppress(ValueError, RecursionError):
        keys = document if isinstance(document := json.loads(text), dict) else {}
        is_coco = len(keys.keys() & {'images', 'annotations', 'categories'}) > 1
        return is_coco or bool(scalabel_frames(document))
    return bool(re.search(r'"(category_id|box2d|poly2d)"\s*:', text))  # as after a cut download


def _coco_pictures(index: CocoIndex, file: Path) -> list[Picture]:
    pictures = []
    for image in index.images:
        video, frame = image.get('video_id'), image.get('frame_id', image.get('frame_index'))
        # Each split's file may number its videos from the start.
        name = index.videos.get(str(video)) or f'{file.stem}/{video}'
        drive = None if video in (None, '', -1) else str(name)
        moment = (frame,) if isinstance(frame, int | float) else ()
        pictures.append(
            Picture(image['file_name'], f'image {image["id"]}', drive=drive, moment=moment)
        )
    return pictures


def _yolo_training_split(file: Path, media_root: Path | None) -> list[Entry]:
    try:
        settings = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise UserError(f'{file}: not YAML ({" ".join(str(error).split())[:200]})') from error
    if not isinstance(settings, dict) or not (train := settings.get('train')):
        raise UserError(f"{file} has no `train` that names the images, as YOLO's data.yaml does")
    # `path` often starts at Ultralytics' own folder, or is another machine's.
    path = _with_slashes(settings.get('path') or '')
    roots = [media_root] if media_root else [file.parent / path, file.parent]
    images: list[str] = []
    for name in map(_with_slashes, train if isinstance(train, list) else [train]):
        # Roboflow writes `../train/images` for a folder beside this file.
        places = [os.path.abspath(r / x) for r in roots for x in (name, name.removeprefix('../'))]
        if not (found := next(filter(os.path.exists, places), None)):
            raise _not_found(file, ', '.join(dict.fromkeys(places)))
        if os.path.isdir(found):
            own = _images_under(found)
        else:
            lines = filter(None, map(str.strip, read_text(Path(found)).splitlines()))
            listed = [Entry(Picture(line), found) for line in lines]
            located = _locate(Path(found), listed, [Path(found).parent, *roots], ['{name}'])
            own = [each.picture.name for each in located]
        if not own:
            raise _not_found(file, found)
        images += own
    entries = _with_yolo_labels(list(dict.fromkeys(images)), file)
    if not _have_labels(entries):
        raise UserError(f'{file}: no .txt files of labels in {entries[0].labels}')
    return entries


def _yolo_split(source: Path) -> list[Entry] | None:
    # Where the folder holds all the splits, the others must stay unseen.
    inner = ['images/train', 'train/images', 'images', *['train'] * (source.name == 'images')]
    folder = next(filter(Path.is_dir, (source / name for name in inner)), source)
    labels = _labels_for(str(folder))
    names = names_file_for(f'{labels}/any.txt')
    if not os.path.isdir(labels) or (labels == str(folder) and not names):
        return None  # raw footage
    # Ultralytics names the file for the data set, as in coco8.yaml.
    others = [file for root in Path(labels).parents[:2] for file in _files_in(root, '.yaml')]
    names = names or (others[0] if len(others) == 1 else None)
    entries = _with_yolo_labels(_images_under(str(folder)), names)
    return entries if _have_labels(entries) else None


def _with_yolo_labels(images: Sequence[str], names: Path | None) -> list[Entry]:
    # The cell is a folder, since an image with no objects has no file.
    labels = {folder: _labels_for(folder) for folder in set(map(os.path.dirname, images))}
    return [
        Entry(Picture(x, os.path.basename(x)), labels[os.path.dirname(x)], names) for x in images
    ]


def _labels_for(folder: str) -> str:
    """Puts `labels` for the last `images`, as Ultralytics does. Else they are beside the images."""
    mirrored = '/labels/'.join(f'{folder}/'.rsplit('/images/', 1)).removesuffix('/')
    return mirrored if os.path.isdir(mirrored) or not _files_in(Path(folder), '.txt') else folder


def _have_labels(entries: Sequence[Entry]) -> bool:
    return any(_files_in(Path(folder), '.txt') for folder in {each.labels for each in entries})


def _locate(
    source: Path, entries: Sequence[Entry], roots: Sequence[Path], patterns: Sequence[str]
) -> list[Entry]:
    """Gives the images their paths, by the root and the pattern that find the most of a sample."""
    if not entries:
        raise UserError(f'{source} lists no image')
    splits = {labels: _split_of(labels) for labels in {each.labels for each in entries}}

    def path_of(entry: Entry, root: Path | str, pattern: str) -> str:
        name, camera = _with_slashes(entry.picture.name), entry.picture.camera
        below = pattern.format(
            name=name,
            base=os.path.basename(name),
            split=splits[entry.labels],
            drive=entry.picture.drive or '.',
            camera=camera,
            folder=folder_of(camera),
        )
        return os.path.normpath(os.path.join(root, below))

    sample = entries[:: len(entries) // _SAMPLED + 1]
    hits = {
        (str(root), pattern): sum(os.path.isfile(path_of(each, root, pattern)) for each in sample)
        for root in roots
        for pattern in patterns
    }
    if not hits[best := max(hits, key=hits.__getitem__)]:
        tried = dict.fromkeys(path_of(entries[0], '', pattern) for pattern in patterns)
        raise _not_found(
            source, f'{", ".join(map(str, dict.fromkeys(roots)))} for {", ".join(tried)}'
        )
    return [x._replace(picture=x.picture._replace(name=path_of(x, *best))) for x in entries]


def _split_of(labels: str) -> str:
    """Finds the split in `instances_train2017.json`, `det_val.json` or `train/VIDEO.json`."""
    file = Path(labels)
    return (
        file.parent.name
        if file.parent.name in ('train', 'val', 'test')
        else file.stem.split('_')[-1]
    )


def _not_found(source: Path, places: str) -> UserError:
    return UserError(
        f'{source}: found no images; looked in {places}; name their root with --media-root'
    )


def _as_images(patterns: Sequence[str]) -> list[str]:
    return [pattern + suffix for pattern in patterns for suffix in ('.png', '.jpg')]


def _with_slashes(path: object) -> str:
    return str(path).replace('\\', '/')


def _files_in(folder: Path, suffix: str) -> list[Path]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / x for x in names if x.lower().endswith(suffix) and not x.startswith('.')]


def _images_under(folder: str) -> list[str]:
    images = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith('.')]
        images += [f'{parent}/{x}' for x in names if is_image(x) and not x.startswith('.')]
    return images

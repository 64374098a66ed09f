"""The clips of an annotated data set, as it comes: COCO, YOLO, KITTI, BDD100K or an info file."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import yaml

from hopmm.errors import UserError
from hopmm.media.archives import files_under
from hopmm.media.footage import Footage, is_image
from hopmm.readers.findings.cells import FINDINGS, FileCell, names_file_for
from hopmm.readers.findings.coco import CocoIndex, ImageIndex, Picture
from hopmm.readers.findings.info_files import folder_of
from hopmm.readers.findings.reading import is_document, open_document
from hopmm.readers.findings.scalabel import scalabel_frames
from hopmm.readers.groups import natural_order
from hopmm.readers.record import Record
from hopmm.readers.rows.text import read_text

_ROBOFLOW = re.compile(r'_[a-zA-Z]+\.rf\.\w+$')  # follows the name of each copy of a frame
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
        pictures = _find_pictures(Path(os.path.abspath(source)), root)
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


def _find_pictures(source: Path, media_root: Path | None) -> list[Picture] | None:
    """Returns a data set's images, or None if the source is no data set. Paths are absolute."""
    if source.suffix.lower() in ('.yaml', '.yml') and source.is_file():
        return _yolo_training_split(source, media_root)
    if not source.is_dir():
        return _in_documents([source], media_root) if source.is_file() else None
    for folder in (source / 'training', source):
        for labels in (folder / 'label_2', folder / 'label_02'):
            if labels.is_dir():
                return _find_pictures(labels, media_root)
    for name in ('data.yaml', 'dataset.yaml'):
        if (source / name).is_file():
            return _yolo_training_split(source / name, media_root)
    texts = _files_in(source, '.txt')
    if source.name == 'label_2':
        pictures = [Picture(file.stem, labels=str(file)) for file in texts]
        return _locate(source, pictures, [media_root or source.parent], _as_images(_KITTI_OBJECTS))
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


def _in_documents(files: Sequence[Path], media_root: Path | None) -> list[Picture] | None:
    """Lists one file that covers many images, or a folder's files, of one video each."""
    pictures: list[Picture] = []
    for file in files:
        if (index := _open_data_set(file)) is None and file == files[0]:
            return None
        if index is None or (len(files) > 1 and isinstance(index, CocoIndex)):
            raise UserError(
                f'{file} has no frames of BDD100K or KITTI; name one file, not its folder'
            )
        pictures += [each._replace(objects=None, labels=str(file)) for each in index.pictures]
    if not files:
        return None
    patterns: Sequence[str]
    if file.suffix.lower() == '.txt':
        depth, patterns = 2, _as_images([*_KITTI_TRACKS, *['{name}'] * (len(files) == 1)])
    elif file.suffix.lower() == '.pkl':
        depth, patterns = 1, _INFOS
    else:
        depth, patterns = (2, _COCO) if isinstance(index, CocoIndex) else (5, _BDD100K)
    roots = [media_root] if media_root else file.parents[:depth]
    return _locate(file.parent if files[1:] else file, pictures, roots, patterns)


def _open_data_set(file: Path) -> ImageIndex | None:
    try:
        document = open_document(str(file)) if is_document(str(file)) else None
    except UserError:
        if file.suffix.lower() == '.json' and not _is_meant_as_data_set(file):
            return None  # the reader of tables says what is wrong with it, if anything is
        raise
    return document if isinstance(document, ImageIndex) else None


def _is_meant_as_data_set(file: Path) -> bool:
    text = read_text(file)
    with suppress(ValueError, RecursionError):
        keys = document if isinstance(document := json.loads(text), dict) else {}
        is_coco = len(keys.keys() & {'images', 'annotations', 'categories'}) > 1
        return is_coco or bool(scalabel_frames(document))
    return bool(re.search(r'"(category_id|box2d|poly2d)"\s*:', text))  # as after a cut download


def _yolo_training_split(file: Path, media_root: Path | None) -> list[Picture]:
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
            own = list(filter(is_image, files_under(found)))
        else:
            lines = filter(None, map(str.strip, read_text(Path(found)).splitlines()))
            listed = [Picture(line, labels=found) for line in lines]
            located = _locate(Path(found), listed, [Path(found).parent, *roots], ['{name}'])
            own = [each.name for each in located]
        if not own:
            raise _not_found(file, found)
        images += own
    pictures = _with_yolo_labels(list(dict.fromkeys(images)), file)
    if not _have_labels(pictures):
        raise UserError(f'{file}: no .txt files of labels in {pictures[0].labels}')
    return pictures


def _yolo_split(source: Path) -> list[Picture] | None:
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
    pictures = _with_yolo_labels(list(filter(is_image, files_under(str(folder)))), names)
    return pictures if _have_labels(pictures) else None


def _with_yolo_labels(images: Sequence[str], names: Path | None) -> list[Picture]:
    # The cell is a folder, since an image with no objects has no file.
    labels = {folder: _labels_for(folder) for folder in set(map(os.path.dirname, images))}
    return [
        Picture(x, os.path.basename(x), labels=labels[os.path.dirname(x)], names_file=names)
        for x in images
    ]


def _labels_for(folder: str) -> str:
    """Puts `labels` for the last `images`, as Ultralytics does. Else they are beside the images."""
    mirrored = '/labels/'.join(f'{folder}/'.rsplit('/images/', 1)).removesuffix('/')
    return mirrored if os.path.isdir(mirrored) or not _files_in(Path(folder), '.txt') else folder


def _have_labels(pictures: Sequence[Picture]) -> bool:
    return any(_files_in(Path(folder), '.txt') for folder in {each.labels for each in pictures})


def _locate(
    source: Path, pictures: Sequence[Picture], roots: Sequence[Path], patterns: Sequence[str]
) -> list[Picture]:
    """Gives the images their paths, by the root and the pattern that find the most of a sample."""
    if not pictures:
        raise UserError(f'{source} lists no image')
    splits = {labels: _split_of(labels) for labels in {each.labels for each in pictures}}

    def path_of(picture: Picture, root: Path | str, pattern: str) -> str:
        name, camera = _with_slashes(picture.name), picture.camera
        below = pattern.format(
            name=name,
            base=os.path.basename(name),
            split=splits[picture.labels],
            drive=picture.drive or '.',
            camera=camera,
            folder=folder_of(camera),
        )
        return os.path.normpath(os.path.join(root, below))

    sample = pictures[:: len(pictures) // _SAMPLED + 1]
    hits = {
        (str(root), pattern): sum(os.path.isfile(path_of(each, root, pattern)) for each in sample)
        for root in roots
        for pattern in patterns
    }
    if not hits[best := max(hits, key=hits.__getitem__)]:
        tried = dict.fromkeys(path_of(pictures[0], '', pattern) for pattern in patterns)
        raise _not_found(
            source, f'{", ".join(map(str, dict.fromkeys(roots)))} for {", ".join(tried)}'
        )
    return [x._replace(name=path_of(x, *best)) for x in pictures]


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

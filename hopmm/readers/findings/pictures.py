"""Finds a data set's images, as it comes: COCO, YOLO, KITTI, BDD100K or an info file."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from hopmm.errors import UserError
from hopmm.media.archives import files_under
from hopmm.media.footage import is_image
from hopmm.readers.findings.cells import names_file_for
from hopmm.readers.findings.coco import CocoIndex, ImageIndex, Picture
from hopmm.readers.findings.info_files import folder_of
from hopmm.readers.findings.reading import is_document, open_document
from hopmm.readers.findings.scalabel import scalabel_frames
from hopmm.readers.rows.text import read_text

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


def find_pictures(source: Path, media_root: Path | None) -> list[Picture] | None:
    """Returns a data set's images, or None if the source is no data set. Paths are absolute."""
    if source.suffix.lower() in ('.yaml', '.yml') and source.is_file():
        return _yolo_training_split(source, media_root)
    if not source.is_dir():
        return _in_documents([source], media_root) if source.is_file() else None
    for folder in (source / 'training', source):
        for labels in (folder / 'label_2', folder / 'label_02'):
            if labels.is_dir():
                return find_pictures(labels, media_root)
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

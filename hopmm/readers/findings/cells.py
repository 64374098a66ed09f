"""What a table's cell of findings names: files, a folder of them, and the names of the classes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import yaml

from hopmm.errors import UserError
from hopmm.media.archives import cache_key
from hopmm.readers.findings.finding import as_word
from hopmm.readers.rows import column_name
from hopmm.readers.rows.text import read_text

FINDINGS = 'findings'
SUFFIXES = ('.json', '.txt', '.png', '.pkl')

_QUOTED = re.compile(r'"([^"]*)"|' r"'([^']*)'")
_ENDINGS = (*SUFFIXES, '/', '\\')
_BETWEEN_FILES = re.compile(r'(?i)(\.(?:json|txt|png|pkl))\s*[;|,\n]\s*')
_WITH_NAMES = re.compile(r'(?i)(.+?);\s*([^;]+\.ya?ml)\s*')
_OPENS_LIST = re.compile(r'\s*\[\s*[\[\]{]')  # of dicts, of lists or of nothing
_OF_ONE_IMAGE = tuple(suffix for suffix in SUFFIXES if suffix != '.pkl')
_FILES = ('classes.txt', 'obj.names', 'data.yaml', 'dataset.yaml')
# Where YOLO's data sets keep their labels. The names of any other folder's classes may differ.
_BELOW_THE_ROOT = re.compile(r'/((train|val|test)[^/]*/labels|labels|obj_\w+_data)(/[^/]+){0,3}$')


class FileCell(str):
    """A cell's text as it was written, with the files that it names.

    Only a table's reader or a local caller makes one. A plain string, as a server's client sends
    it, is never opened.
    """

    paths: tuple[str, ...]
    images: tuple[str, ...]
    """The row's images, by whose names a folder or a COCO file is searched."""
    names_file: Path | None = None
    """The file that names the classes, if it is known and need not be looked for."""

    @classmethod
    def of(cls, text: str, root: str, images: Sequence[str]) -> 'FileCell':
        cell = cls(text)
        if both := _WITH_NAMES.fullmatch(text):
            text, cell.names_file = both[1], Path(root, both[2].replace('\\', '/'))
        names = _listed_names(text) or _BETWEEN_FILES.sub('\\1\n', text.strip()).splitlines()
        cell.paths = tuple(os.path.join(root, re.sub(r'\\+', '/', name)) for name in names)
        cell.images = tuple(images)
        return cell


class PlainText(str):
    """Text from an untrusted client, which is never treated as a path."""


@lru_cache(maxsize=4096)
def is_findings_column(header: Any) -> bool:
    """`findings`, or `findings_NAME` where a table has several."""
    return column_name(str(header)).partition('_')[0] == FINDINGS


def holds_findings(header: Any, cell: Any) -> bool:
    """Whether a cell holds findings. A column named `findings` may also hold free text."""
    return is_findings_column(header) and bool(file_cells_in(cell) or _OPENS_LIST.match(str(cell)))


def locate_files(fields: Mapping[str, Any], root: str, images: Sequence[str]) -> dict[str, Any]:
    """Returns the fields with paths in findings columns as `FileCell`s, relative to `root`."""

    def locate(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], str | os.PathLike):
            return list(map(locate, value))
        if not isinstance(value, str | os.PathLike) or isinstance(value, FileCell | PlainText):
            return value
        text = str(value).strip()
        is_folder = text and os.path.isdir(os.path.join(root, text))
        is_listed = _listed_names(text) or _WITH_NAMES.fullmatch(text)
        names_files = is_folder or text.lower().endswith(_ENDINGS) or is_listed
        return FileCell.of(str(value), root, images) if names_files and '://' not in text else value

    return {k: locate(value) if is_findings_column(k) else value for k, value in fields.items()}


def file_cells_in(value: Any) -> list[FileCell]:
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, FileCell)]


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


class ClassNames(NamedTuple):
    given: Mapping[int, str] = {}
    """The names that the config gives, which replace any file's."""
    renamed: Container[str] = ()
    """The labels that the config renames, which may be bare numbers, as in `{'0': 'car'}`."""
    are_needed: bool = True
    """If false, and there are no names at all, a class is `class N`."""
    file: Path | None = None
    """The file of names, in place of the one beside the findings."""

    def for_file(self, path: str | None) -> Callable[[int], str]:
        """Returns the function that names the classes in a file of findings, or in a cell."""

        @lru_cache
        def name_of(number: int) -> str:
            file = (self.file or names_file_for(path)) if path and not self.given else None
            names = _read_names(file, cache_key(file)) if file else self.given
            if names.get(number):
                return as_word(names[number], f'class {number}')
            if str(number) in names.values() or (not names and str(number) in self.renamed):
                return str(number)  # which is a name, such as a speed limit's
            if not names and not self.are_needed:
                return f'class {number}'
            in_file = path and f'in {file or Path(path).with_name(_FILES[0])}, from class 0, or '
            raise UserError(
                f"class {number} has no name; list the names {in_file or ''}as the source's "
                '`classes`'
            )

        return name_of


def names_file_for(path: str) -> Path | None:
    """Finds the names beside a file or, for YOLO's, up to the root of its data set."""
    file = Path(path).absolute()
    below = file.suffix.lower() == '.txt' and _BELOW_THE_ROOT.search(file.parent.as_posix())
    folders = file.parents[: 1 + (below[0].count('/') if below else 0)]
    return next((f / name for f in folders for name in _FILES if (f / name).is_file()), None)


def quoted_names(text: str) -> list[str]:
    """Parses a list of files that a spreadsheet holds as text, such as `['a.txt', 'b.txt']`.

    It is not read as code: Windows' backslashes are rarely doubled, and numpy writes no commas.
    """
    return [(double or single).replace('\\\\', '\\') for double, single in _QUOTED.findall(text)]


def _listed_names(text: str) -> list[str]:
    names = quoted_names(text) if re.match(r'\s*\[\s*[\'"]', text) else []
    return names if all(name.lower().endswith(SUFFIXES) for name in names) else []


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


@lru_cache(maxsize=256)
def _read_names(file: Path, version: tuple) -> dict[int, str]:
    text = read_text(file)
    if file.suffix.lower() not in ('.yaml', '.yml'):
        return dict(enumerate(map(str.strip, text.splitlines())))
    try:
        names = yaml.load(text, yaml.BaseLoader)['names']  # all text, so that `no` is not False
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {int(number): name for number, name in pairs}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f'{file} has no `names` that list the classes by number') from error

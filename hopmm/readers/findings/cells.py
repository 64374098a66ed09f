"""A table's cells that name files of findings, and the columns that hold findings."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from hopmm.readers.rows import column_name

FINDINGS = 'findings'
SUFFIXES = ('.json', '.txt', '.png', '.pkl')
_ENDINGS = (*SUFFIXES, '/', '\\')
_BETWEEN_FILES = re.compile(r'(?i)(\.(?:json|txt|png|pkl))\s*[;|,\n]\s*')
_WITH_NAMES = re.compile(r'(?i)(.+?);\s*([^;]+\.ya?ml)\s*')
_OPENS_LIST = re.compile(r'\s*\[\s*[\[\]{]')  # of dicts, of lists or of nothing
QUOTED = re.compile(r'"([^"]*)"|' r"'([^']*)'")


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


def _listed_names(text: str) -> list[str]:
    """Parses a list of files that a spreadsheet holds as text, such as `['a.txt', 'b.txt']`."""
    if not re.match(r'\s*\[\s*[\'"]', text):
        return []
    names = [double or single for double, single in QUOTED.findall(text)]
    return names if all(name.lower().endswith(SUFFIXES) for name in names) else []


def file_cells_in(value: Any) -> list[FileCell]:
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, FileCell)]

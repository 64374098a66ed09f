"""The names of numbered classes, from a source's config or from a file beside the findings."""

import re
from collections.abc import Callable, Container, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import yaml

from hopmm.errors import UserError
from hopmm.media.archives import cache_key
from hopmm.readers.findings.values import as_word
from hopmm.readers.rows.text import read_text

_FILES = ('classes.txt', 'obj.names', 'data.yaml', 'dataset.yaml')
# Where YOLO's data sets keep their labels. The names of any other folder's classes may differ.
_BELOW_THE_ROOT = re.compile(r'/((train|val|test)[^/]*/labels|labels|obj_\w+_data)(/[^/]+){0,3}$')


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
    layout = file.suffix.lower() == '.txt' and _BELOW_THE_ROOT.search(file.parent.as_posix())
    folders = file.parents[: 1 + (layout[0].count('/') if layout else 0)]
    return next((f / name for f in folders for name in _FILES if (f / name).is_file()), None)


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

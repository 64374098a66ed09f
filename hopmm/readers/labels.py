"""Reads the output of `hopmm label`: a hopmm table with a `file` column and escaped text."""

import re
from collections.abc import Mapping
from typing import Any

from hopmm.media.footage import is_image, is_video
from hopmm.readers.rows import column_name
from hopmm.readers.rows.escaping import unescape
from hopmm.readers.values import is_blank, require_format_version

FORMAT_VERSION = 2
"""Version 1 had neither `checked` nor `model_answer`."""
FILE, CHECKED, MODEL_ANSWER, LABELLED_BY = 'file', 'checked', 'model_answer', 'labelled_by'
MODEL_LABELLED = 'model-labelled'
FRAME_COLUMNS = ('video', 'images', 'image')


def is_labels(cells: dict[str, Any]) -> bool:
    return LABELLED_BY in cells and 'format_version' in cells


def version_in(cells: Mapping[str, Any]) -> int | None:
    version = cells.get('format_version')
    return None if is_blank(version) else require_format_version(version, FORMAT_VERSION)


def as_written(cells: dict[str, Any], spreadsheet: bool) -> dict[str, Any]:
    """Checks the format version of a row from `hopmm label`, and undoes a spreadsheet's changes."""
    is_version_1 = version_in(cells) == 1
    if not spreadsheet:
        return cells
    plain = {k: unescape(v, is_version_1) if isinstance(v, str) else v for k, v in cells.items()}
    for key in ('start', 'end'):  # hopmm writes no thousands separator, so 10,043 is 10.043
        if is_labels(cells) and re.fullmatch(r'\d+,\d+', str(plain.get(key))):
            plain[key] = plain[key].replace(',', '.')
    return plain


def with_file_as_frames(
    cells: dict[str, Any], any_suffix: bool, spreadsheet: bool
) -> dict[str, Any] | None:
    """Moves a row's `file` to `images` or `video`. Returns None unless it alone names the frames.

    If the row has no `drive` column, each file counts as its own drive.
    """
    keys = {column_name(key): key for key in cells}
    name = cells[keys[FILE]] if FILE in keys else None
    if not isinstance(name, str) or not name.strip() or keys.keys() & FRAME_COLUMNS:
        return None
    if not (any_suffix or is_video(name.strip()) or is_image(name.strip())):
        return None
    row = dict(as_written(cells, spreadsheet))
    name = row.pop(keys[FILE]).strip()
    drive = {} if 'drive' in keys else {'drive': name}
    return {**row, 'images' if is_image(name) else 'video': [name], **drive}

"""The tables of `hopmm label`: hopmm's own table, with the frames under `file` and text escaped."""

import re
from typing import Any

from hopmm.media.footage import is_image, is_video
from hopmm.readers.values import is_blank, require_format_version
from hopmm.rows import column_name
from hopmm.rows.escaping import unescape

FORMAT_VERSION = 1
FILE, LABELLED_BY = 'file', 'labelled_by'
FRAME_COLUMNS = ('video', 'images', 'image')


def is_labels(cells: dict[str, Any]) -> bool:
    return LABELLED_BY in cells and 'format_version' in cells


def from_labels(cells: dict[str, Any]) -> dict[str, Any]:
    """Checks such a row's version, and undoes what a CSV has done to it."""
    if not is_blank(version := cells.get('format_version')):
        require_format_version(version, FORMAT_VERSION)
    plain = {key: unescape(v) if isinstance(v, str) else v for key, v in cells.items()}
    for key in ('start', 'end'):  # hopmm writes no thousands, so 10,043 has a decimal comma
        if is_labels(cells) and re.fullmatch(r'\d+,\d+', str(plain.get(key))):
            plain[key] = plain[key].replace(',', '.')
    return plain


def with_file_as_frames(cells: dict[str, Any], any_suffix: bool) -> dict[str, Any] | None:
    """None unless `file` alone gives the row's frames. Each file is a drive, if none is named."""
    keys = {column_name(key): key for key in cells}
    name = cells[keys[FILE]] if FILE in keys else None
    if not isinstance(name, str) or not name.strip() or keys.keys() & FRAME_COLUMNS:
        return None
    if not (any_suffix or is_video(name.strip()) or is_image(name.strip())):
        return None
    row = from_labels(cells)
    name = row.pop(keys[FILE]).strip()
    drive = {} if 'drive' in keys else {'drive': name}
    return {**row, 'images' if is_image(name) else 'video': [name], **drive}

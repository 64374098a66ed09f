"""What marks the tables of `hopmm label`. Otherwise they are hopmm's own table."""

from typing import Any

from hopmm.errors import UserError
from hopmm.readers.values import is_blank
from hopmm.rows.escaping import unescape

FORMAT_VERSION = 1
FILE, LABELLED_BY = 'file', 'labelled_by'


def from_labels(cells: dict[str, Any]) -> dict[str, Any]:
    """Checks such a row's version and unescapes its text. Any other row stays as it is."""
    if LABELLED_BY not in cells or 'format_version' not in cells:
        return cells
    version = cells['format_version']
    if not is_blank(version) and str(version).removesuffix('.0') != str(FORMAT_VERSION):
        raise UserError(f'format version {version}, and this hopmm reads {FORMAT_VERSION}; upgrade')
    return {key: unescape(v) if isinstance(v, str) else v for key, v in cells.items()}

import re
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_path

from hopmm.errors import UserError

# Not splitlines(): it also splits at characters that a cell or a JSON string may hold.
_LINE = re.compile(r'[^\r\n]*(?:\r\n?|\n)|[^\r\n]+')


def read_text(path: Path) -> str:
    text = from_path(path, cp_isolation=['utf_8', 'utf_16', 'cp1252']).best()
    if text is None:
        raise UserError(f'{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8')
    return str(text)


def lines_of(text: str) -> Iterator[str]:
    """With their ends, and without a second copy of the text."""
    return (match[0] for match in _LINE.finditer(text))

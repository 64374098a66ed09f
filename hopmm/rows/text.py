import io
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_path

from hopmm.errors import UserError

ASSUMED_ENCODING = (
    'file that is not UTF-8, read as Windows-1252 (cp1252); if its letters come out wrong, '
    'name its encoding'
)

_BLOCK = 2**18
_NAME_IT = 'save it as UTF-8, or name its encoding, such as cp1251 or gbk'


def read_text(path: Path, encoding: str | None = None, notes: Counter[str] | None = None) -> str:
    """Reads a text file, and detects its encoding unless one is given.

    Almost any bytes are valid Windows-1252, so falling back to it is recorded in `notes`.
    """
    if encoding is not None:
        return _decode(path, encoding)
    # These settings take the first encoding that decodes. The library's usual heuristics would
    # reject some valid UTF-8.
    encodings = ['utf_8', 'utf_16', 'cp1252']
    text = from_path(path, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings).best()
    if text is None:
        raise UserError(f'{path}: not text in UTF-8, UTF-16 or Windows-1252; {_NAME_IT}')
    if notes is not None and text.encoding == 'cp1252':
        notes[ASSUMED_ENCODING] += 1
    return str(text)


def _decode(path: Path, encoding: str) -> str:
    try:
        return path.read_bytes().decode(encoding).removeprefix('\ufeff')
    except UnicodeError as error:
        raise UserError(f'{path}: not text in {encoding} ({error}); {_NAME_IT}') from error
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f'{path}: unknown encoding {encoding!r}; {_NAME_IT}') from error


def lines_of(text: str) -> Iterator[str]:
    """Yields the lines with their endings, a block at a time to avoid copying the whole text."""
    start = 0
    while start < len(text):
        end = text.find('\n', start + _BLOCK) + 1 or len(text)
        # Not splitlines(): it also splits at characters that a cell or a JSON string may hold.
        yield from io.StringIO(text[start:end], newline='')
        start = end

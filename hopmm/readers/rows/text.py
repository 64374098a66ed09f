import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import chardet

from hopmm.errors import UserError

GUESSED = 'by a guess; if its letters come out wrong, name its encoding'

_BLOCK = 2**18
_NAME_IT = 'save it as UTF-8, or name its encoding, such as cp1251 or gbk'


def read_text(path: Path, encoding: str | None = None, notes: Counter[str] | None = None) -> str:
    """Reads a text file. A detected encoding other than UTF-8 is named in `notes`."""
    content, is_guess = path.read_bytes(), encoding is None
    if is_guess:
        # The two that are left out would give another meaning to plain ASCII.
        encoding = chardet.detect(
            content, max_bytes=len(content) + 1, exclude_encodings=['utf-7', 'hz']
        )['encoding']
    if encoding is None:
        raise UserError(f'{path}: not text; {_NAME_IT}')
    if is_guess and notes is not None and not encoding.lower().startswith(('ascii', 'utf-8')):
        notes[f'file read as {encoding}, {GUESSED}'] += 1
    try:
        return content.decode(encoding).removeprefix('\ufeff')
    except UnicodeError as error:
        raise UserError(f'{path}: not text in {encoding} ({error}); {_NAME_IT}') from error
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f'{path}: unknown encoding {encoding!r}; {_NAME_IT}') from error


def lines_of(text: str) -> Iterator[str]:
    """Yields the lines with their endings, a block at a time to avoid copying the whole text."""
    start = 0
    while start < len(text):
        end = text.find('\n', start + _BLOCK) + 1 or len(text)
        # Files that were joined by `cat` keep their byte order marks.
        block = text[start:end].removeprefix('\ufeff').replace('\n\ufeff', '\n')
        # Not splitlines(): it also splits at characters that a cell or a JSON string may hold.
        yield from io.StringIO(block, newline='')
        start = end

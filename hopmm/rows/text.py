import io
import math
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_path

from hopmm.errors import UserError

_BLOCK = 2**18


def read_text(path: Path) -> str:
    # With no text to judge, it takes the first that decodes. It would call some UTF-8 too odd.
    encodings = ['utf_8', 'utf_16', 'cp1252']
    text = from_path(path, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings).best()
    if text is None:
        raise UserError(f'{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8')
    return str(text)


def lines_of(text: str) -> Iterator[str]:
    """With their ends. Block by block, since a second copy of the text would double the memory."""
    start = 0
    while start < len(text):
        end = text.find('\n', start + _BLOCK) + 1 or len(text)
        # Not splitlines(): it also splits at characters that a cell or a JSON string may hold.
        yield from io.StringIO(text[start:end], newline='')
        start = end

import re
from functools import lru_cache
from typing import Any, NamedTuple


class Row(NamedTuple):
    origin: str
    """Where the row is, for error messages, such as `table.csv, row 3`."""
    cells: dict[str, Any]
    fault: str | None = None
    """Why the row could not be read, if it could not."""


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """Normalises a header, so that ` Question ID ` becomes `question_id`."""
    return re.sub(r'[\s-]+', '_', header.strip().lower())

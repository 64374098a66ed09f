import re
from functools import lru_cache
from typing import Any, NamedTuple


class Row(NamedTuple):
    origin: str
    """For messages: `table.csv, row 3`."""
    cells: dict[str, Any]
    fault: str | None = None
    """Why it could not be read."""


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """` Question ID ` is `question_id`."""
    return re.sub(r'[\s-]+', '_', header.strip().lower())

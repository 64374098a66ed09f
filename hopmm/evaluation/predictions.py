import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hopmm.files import write_text

FORMAT_VERSION = 1


def write_predictions(path: Path, predictions: Iterable[Mapping[str, Any]]) -> None:
    """JSON Lines, each with `id`, `question`, `answer` and `format_version`."""
    rows = (
        {key: row[key] for key in ('id', 'question', 'answer')} | {'format_version': FORMAT_VERSION}
        for row in predictions
    )
    write_text(path, ''.join(json.dumps(row, ensure_ascii=False) + '\n' for row in rows))

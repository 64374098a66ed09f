"""Hashes of a dataset's rows, which show whether and how a run's data has changed."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any


def describe_data(dataset: Any) -> dict[str, Any]:
    """Hashes a dataset's questions, answers, frames and fields.

    Frames count by their paths relative to the table's folder, so the data can be moved.
    """
    digests = {what: hashlib.sha256() for what in ('questions', 'answers', 'frames', 'fields')}
    roots = [dataset.reading['media_root'], *map(os.path.dirname, dataset.files)]
    root_forms = {
        as_form(root) for root in roots if root is not None for as_form in (str, os.path.abspath)
    }
    folders = re.compile(
        '|'.join(f'^{re.escape(root)}/*' for root in sorted(root_forms, key=len)[::-1])
    )
    for index in range(len(dataset)):
        row = dataset.get_data_info(index)
        names = [folders.sub('', file) for file in row['footage'].files]
        values = (row['question'], row['history']), row['references'], (names, row['footage'][2:])
        for digest, value in zip(digests.values(), (*values, row['fields']), strict=True):
            digest.update(repr(value).encode('utf-8', 'backslashreplace'))
    return {
        'files': ', '.join(Path(file).name for file in dataset.files),
        'digests': {what: digest.hexdigest()[:16] for what, digest in digests.items()},
    }


def changed_data(
    then: Sequence[Mapping], now: Sequence[Mapping], ignored: str | None = None
) -> Iterator[tuple[str, str]]:
    """Compares two lists from `describe_data`. Yields the old files and a message per change."""
    for before, after in zip(then, now, strict=False):
        for what, digest in after['digests'].items():
            if what != ignored and before['digests'][what] != digest:
                yield before['files'], f'{after["files"]} now has other {what}'

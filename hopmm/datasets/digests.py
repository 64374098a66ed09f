"""Digests of a data set's rows, which tell whether a run's data has changed, and in what."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any


def describe_data(dataset: Any) -> dict[str, Any]:
    """Frames count by their paths from the table's folder, so that the data may move."""
    digests = {what: hashlib.sha256() for what in ('questions', 'answers', 'frames', 'fields')}
    roots = [dataset.reading['media_root'], *map(os.path.dirname, dataset.files)]
    spellings = {
        spell(root) for root in roots if root is not None for spell in (str, os.path.abspath)
    }
    folders = re.compile(
        '|'.join(f'^{re.escape(root)}/*' for root in sorted(spellings, key=len)[::-1])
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
    """Compares lists of `describe_data`. For each change: the files before, and a sentence."""
    for before, after in zip(then, now, strict=False):
        for what, digest in after['digests'].items():
            if what != ignored and before['digests'][what] != digest:
                yield before['files'], f'{after["files"]} now has other {what}'

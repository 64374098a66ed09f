"""Hashes of what a model was trained on, which show whether other rows repeat any of it."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from hopmm.errors import UserError, first_line
from hopmm.media.archives import hash_files
from hopmm.readers.groups import group_of
from hopmm.readers.record import Record

_FILE = 'trained_on.npy'


def hash_records(records: Sequence[Record]) -> set[int]:
    """Hashes the records' groups and files. Files count by content, so they may move."""
    return {number for _, _, number in _hashes(records, with_groups=True)}


def find_leak(
    records: Sequence[Record],
    trained: Collection[int],
    with_groups: bool,
    allowed_drives: Collection[str] = (),
) -> str | None:
    """Describes the first record that has a file, or if asked a group, among these hashes."""
    allowed = {f'the drive {name}' for name in allowed_drives}
    leaks: dict[int, str] = {}
    for record, what, number in _hashes(records, with_groups) if trained else ():
        if number in trained and what not in allowed:
            leaks.setdefault(id(record), f'{record.origin}: {what} is in the training data')
    if not leaks:
        return None
    return f'{next(iter(leaks.values()))} ({len(leaks)} of {len(records)} rows leak)'


def refusal_of(leak: str, model: object) -> UserError:
    return UserError(
        f'{leak}, so {model} would score too well; test on other drives, or pass --allow-leakage'
    )


def read_hashes(folder: str | PathLike) -> set[int]:
    """Reads the hashes in a checkpoint or an export. One of format 1 has none."""
    path = Path(folder, _FILE)
    try:
        return set(np.load(path).tolist()) if path.is_file() else set()
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f'{path} is damaged: {first_line(error)}') from error


def write_hashes(folder: Path, hashes: Collection[int]) -> None:
    if hashes:
        np.save(folder / _FILE, np.array(sorted(hashes), np.uint64))


def _hashes(records: Sequence[Record], with_groups: bool) -> Iterator[tuple[Record, str, int]]:
    contents = hash_files(file for record in records for file in record.footage.files)
    for record in records:
        yield from ((record, f, contents[f]) for f in record.footage.files if f in contents)
        if not record.footage.files:
            yield record, 'the question', _hash(repr((record.question, list(record.history))))
        kind, name = group_of(record)
        if with_groups and kind != 'video' and isinstance(name, str) and name != record.origin:
            yield record, f'the {kind} {name}', _hash(f'{kind} {name}')


def _hash(text: str) -> int:
    digest = hashlib.sha256(text.encode('utf-8', 'backslashreplace')).digest()
    return int.from_bytes(digest[:8], 'big')

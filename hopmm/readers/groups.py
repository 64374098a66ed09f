"""Which rows belong together: those of a drive, or else of a video file, or else of a clip.

Splits, holdouts, leakage checks and confidence intervals all follow this rule.
"""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any

from hopmm.media.archives import hash_files
from hopmm.readers.record import Record


def group_of(record: Record) -> tuple[str, Any]:
    """Returns the kind of the record's group, `drive`, `video` or `clip`, and the group's name."""
    # `hopmm label` gives a file's name as its drive, and cameras use such names again.
    if record.drive is not None and not any(
        _have_one_name(record.drive, f) for f in record.footage.files
    ):
        return 'drive', record.drive
    if record.footage.video:
        return 'video', record.footage.video
    return 'clip', record.clip_key


def number_groups(records: Sequence[Record], with_copies: bool = False) -> list[int]:
    """Numbers each record's group. Groups that share a file or a conversation are one.

    With `with_copies`, so are clips that have copies of one image, which takes reading the files.
    """
    clips = (record for record in records if with_copies and group_of(record)[0] == 'clip')
    contents = hash_files(image for record in clips for image in record.footage.images)
    identify = cache(lambda file: contents.get(file) or os.path.realpath(file))
    return link(records, lambda r: [group_of(r), *map(identify, r.footage.files)])


def link(records: Sequence[Record], keys_of: Callable[[Record], Iterable[Hashable]]) -> list[int]:
    """Gives one number to the records that a key or a conversation connects, even indirectly."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(range(len(records)))
    first_with: dict[Hashable, int] = {}
    for index, record in enumerate(records):
        for other in {first_with.setdefault(key, index) for key in keys_of(record)}:
            linked.merge(index, other)
        if index and record.follows == records[index - 1].id:
            linked.merge(index, index - 1)
    numbers: dict[int, int] = {}
    return [numbers.setdefault(linked[index], len(numbers)) for index in range(len(records))]


def name_groups(records: Iterable[Record]) -> str:
    """Says what the records' groups are, as in `videos` or `drives or clips`."""
    kinds = {group_of(record)[0] for record in records}
    return ' or '.join(f'{kind}s' for kind in ('drive', 'video', 'clip') if kind in kinds)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts frame9 before frame10."""
    parts = re.split(r'(\d+)', name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _have_one_name(drive: str, file: str) -> bool:
    return os.path.basename(drive.replace('\\', '/')) == os.path.basename(file)

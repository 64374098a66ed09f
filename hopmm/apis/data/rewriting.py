"""Rewrites a file of questions as one table, or as three that share no group of rows."""

import math
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.media.archives import file_exists
from hopmm.readers import Problem, Record, RecordFile
from hopmm.readers.groups import link, name_groups, number_groups
from hopmm.readers.table import check_table_path, write_table


def convert_file(file: RecordFile, out: Path, max_bad_rows: int) -> str:
    """Writes the file's records as a table, and says how many."""
    check_table_path(out, [file.path])
    return f'{out}: {write_table(out, _read(file, max_bad_rows))} samples'


def split_file(
    file: RecordFile,
    folder: Path,
    shares: Sequence[float],
    by: str | None,
    seed: int,
    max_bad_rows: int,
) -> str:
    """Writes the file's records as three tables, and says how many each has."""
    paths = {name: folder / f'{name}.jsonl' for name in ('train', 'val', 'test')}
    for path in paths.values():
        if path.exists():  # models may have been scored on it
            raise UserError(f'{path} exists; delete it, or name another folder')
    records = list(_read(file, max_bad_rows))
    parts = split_records(records, dict(zip(paths, shares, strict=True)), by, seed)
    lines = [f'{paths[n]}: {write_table(paths[n], part)} samples' for n, part in parts.items()]
    by = by or name_groups(records).replace('s or', ' or').removesuffix('s')
    return '\n'.join([f'Split by {by} with seed {seed}', *lines])


def split_records(
    records: Sequence[Record], shares: Mapping[str, float], by: str | None = None, seed: int = 0
) -> dict[str, list[Record]]:
    """Splits the records into parts of about these shares, with no group in two of them.

    `by='drive'` requires each row to name its drive, and `by='clip'` keeps only clips whole.
    """
    if not all(0 <= share < math.inf for share in shares.values()) or not any(shares.values()):
        raise UserError(f'the shares must be numbers from 0 up, not {list(shares.values())}')
    shares = {name: share for name, share in shares.items() if share}
    for record in records if by == 'drive' else ():
        if record.drive is None and record.footage.files:
            raise UserError(f'{record.origin}: no "drive"; add one, or leave out --by')
    groups = _number_clips(records) if by == 'clip' else number_groups(records, with_copies=True)
    sizes = Counter(groups)
    if len(sizes) < len(shares):
        units = f'{by}s' if by else name_groups(records)
        raise UserError(
            f'{len(shares)} parts need as many {units} that share no file, and there are '
            f'{len(sizes)}; add footage, or set a share to 0'
        )
    order = list(sizes)
    random.Random(seed).shuffle(order)
    part_of, filled = {}, dict.fromkeys(shares, 0)
    wanted = {name: len(records) * share / sum(shares.values()) for name, share in shares.items()}
    # Groups too large for the smallest part go first, while the largest has room for them.
    order.sort(key=lambda group: -sizes[group] if sizes[group] > min(wanted.values()) else 0)
    for position, group in enumerate(order):
        empty = [name for name in shares if not filled[name]]
        choices = empty if len(empty) == len(order) - position else shares
        part_of[group] = max(choices, key=lambda name: wanted[name] - filled[name])
        filled[part_of[group]] += sizes[group]
    return {
        name: [r for r, group in zip(records, groups, strict=True) if part_of[group] == name]
        for name in shares
    }


def _number_clips(records: Sequence[Record]) -> list[int]:
    """Numbers each record's clip. Clips that share an image or overlap in a video are one."""
    stretches = _join_stretches({record.footage for record in records if record.footage.video})

    def keys_of(record: Record) -> list[Hashable]:
        stretch = [stretches[record.footage]] if record.footage.video else []
        return [('clip', record.clip_key), *record.footage.images, *stretch]

    return link(records, keys_of)


def _join_stretches(stretches: Iterable[Footage]) -> dict[Footage, Footage]:
    """Maps each stretch of a video to the first of those that it overlaps, even indirectly."""
    firsts: dict[Footage, Footage] = {}
    first, end = Footage(), 0.0
    for each in sorted(stretches, key=lambda each: (each.video, each.start or 0)):
        if each.video != first.video or (each.start or 0) >= end:
            first, end = each, 0.0
        firsts[each], end = first, max(end, each.end or math.inf)
    return firsts


def _read(file: RecordFile, max_bad_rows: int) -> Iterator[Record]:
    """Yields the file's records, even without frames or answers, and prints the skipped rows."""
    files, skipped = set[str](), list[Problem]()
    for record in file.records(max_bad_rows, skipped, needs_files=False, needs_answers=False):
        files.update(record.footage.files)
        yield record
    file.require_frames()
    for problem in skipped:
        print(f'Left out {problem}')
    file.notes['bad rows, left out'] += len(skipped)
    file.notes['images or videos not found'] += sum(not file_exists(f) for f in files)
    for note, count in (+file.notes).items():
        print(f'{count} {note}')

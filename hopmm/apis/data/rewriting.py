import math
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.readers import Record
from hopmm.readers.groups import link, name_groups, number_groups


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

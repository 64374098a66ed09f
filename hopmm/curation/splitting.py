import math
import random
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from hopmm.errors import UserError
from hopmm.readers import Record


def split_records(
    records: Sequence[Record], shares: Mapping[str, float], by: str = 'drive', seed: int = 0
) -> dict[str, list[Record]]:
    """Splits the records into parts of about these shares, with no drive, clip or frame in two."""
    if not all(0 <= share < math.inf for share in shares.values()) or not any(shares.values()):
        raise UserError(f'the shares must be numbers from 0 up, not {list(shares.values())}')
    shares = {name: share for name, share in shares.items() if share}
    groups = _group(records, by)
    sizes = Counter(groups)
    if len(sizes) < len(shares):
        raise UserError(
            f'{len(shares)} parts need as many {by}s that share no file, and there are '
            f'{len(sizes)}; split by clip, or set a share to 0'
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


def _group(records: Sequence[Record], by: str) -> list[int]:
    """Returns each record's group. A shared name or file links records, also transitively."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(range(len(records)))
    first_with: dict[Hashable, int] = {}
    for index, record in enumerate(records):
        if by == 'drive' and record.drive is None and record.footage.files:
            raise UserError(f'{record.origin}: no "drive"; add one, or split by clip')
        name = ('drive', record.drive) if by == 'drive' and record.drive else record.clip_key
        files = record.footage.files if by == 'drive' else record.footage.images
        for key in ((name,), record.footage if record.footage.files else index, *files):
            linked.merge(index, first_with.setdefault(key, index))
        if record.follows:
            linked.merge(index, index - 1)
    for pair in _overlapping_stretches(records):
        linked.merge(*pair)
    return [linked[index] for index in range(len(records))]


def _overlapping_stretches(records: Sequence[Record]) -> Iterator[tuple[int, int]]:
    stretches = sorted(
        (r.footage.video, r.footage.start or 0, r.footage.end or math.inf, index)
        for index, r in enumerate(records)
        if r.footage.video
    )
    open_video, open_until, previous = None, 0.0, 0
    for video, start, end, index in stretches:
        if video == open_video and start < open_until:
            yield previous, index
            end = max(end, open_until)
        open_video, open_until, previous = video, end, index

"""95% bootstrap intervals over whole clips or drives, since errors within one are correlated."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np

from hopmm.errors import UserError, require_positive_int
from hopmm.evaluation.measure import Measure
from hopmm.readers import Record

RESAMPLES = 2000
_DRAWS_AT_ONCE = 4_000_000
_Unit = TypeVar('_Unit', bound=Hashable)


class Estimate(NamedTuple):
    """A score with its 95% confidence interval."""

    value: float
    """The score, or NaN where the metric is undefined."""
    low: float | None
    """The lower bound. None if there is no interval, as when there is only one unit to resample."""
    high: float | None
    """The upper bound, which is None whenever `low` is."""

    @property
    def defined_value(self) -> float | None:
        """The value, or None in place of NaN, which JSON cannot hold."""
        return None if np.isnan(self.value) else self.value

    def __str__(self) -> str:
        if self.defined_value is None:
            return '-'
        return f'{self.value:.2f}' + (
            '' if self.low is None else f' [{self.low:.2f}, {self.high:.2f}]'
        )


@dataclass(frozen=True)
class Resampling:
    """Chooses the unit that the bootstrap resamples, which should be independent of the others.

    Args:
        unit: `clip` or `drive`. Rows that name no clip are grouped by their frames. A
            conversation is never divided: the clips or drives of its turns are one unit.
        block: The number of consecutive clips of a drive that form one unit. Clips are ordered by
            their names.
    """

    unit: str = 'clip'
    block: int = 1

    def __post_init__(self) -> None:
        require_positive_int('block', self.block)
        if self.unit not in ('clip', 'drive') or (self.unit == 'drive' and self.block > 1):
            raise UserError("resample by unit 'drive', or by 'clip' with or without a block")

    def __str__(self) -> str:
        return f'blocks of {self.block} clips' if self.block > 1 else f'{self.unit}s'

    def units(self, records: Sequence[Record]) -> Sequence[Hashable]:
        """Each record's unit."""
        if self.unit == 'drive':
            for record in records:
                if record.drive is None:
                    raise UserError(f'{record.origin}: no "drive" to resample by')
            return _join_conversations(records, [record.drive for record in records])
        clips = _join_conversations(records, [(r.drive, r.clip_key) for r in records])
        if self.block == 1:
            return clips
        drives = defaultdict(list)
        for drive, clip in sorted(set(clips), key=lambda pair: _natural_order(str(pair[1]))):
            drives[drive].append(clip)
        blocks = {
            (drive, clip): (drive, position // self.block)
            for drive, members in drives.items()
            for position, clip in enumerate(members)
        }
        return [blocks[clip] for clip in clips]


def estimate(
    measure: Measure,
    rows: Sequence[int],
    units: Sequence[Hashable],
    scale: float = 100,
    minus: Measure | None = None,
) -> Estimate:
    """Scores these rows, with an interval. With `minus`, it estimates the paired difference."""
    numbers: dict[Hashable, int] = {}
    unit_of_row = [numbers.setdefault(units[row], len(numbers)) for row in rows]
    scores = _scores(measure, rows, unit_of_row)
    if minus is not None:
        scores = scores - _scores(minus, rows, unit_of_row)
    value, resampled = scores[0], scores[1:]
    resampled = resampled[~np.isnan(resampled)]  # AUROC has none where one class is missing
    if len(numbers) < 2 or not len(resampled):
        return Estimate(float(scale * value), None, None)
    tail = _tail(len(numbers))
    low, high = np.quantile(resampled, [tail, 1 - tail])
    if measure.is_share and minus is None:
        # Near 0 or 1 the bootstrap interval is too narrow, so it is widened to Wilson's.
        varies = resampled.var() > 1e-15
        size = value * (1 - value) / resampled.var() if varies else len(numbers)
        least, most = _wilson_interval(value, min(size, len(rows)))
        low, high = min(low, least), max(high, most)
    return Estimate(*(float(scale * number) for number in (value, low, high)))


def _join_conversations(records: Sequence[Record], units: list[_Unit]) -> list[_Unit]:
    """Merges the units that conversations link, even indirectly, under the first one's name."""
    unit_of = {record.id: unit for record, unit in zip(records, units, strict=True)}
    links = [
        (unit_of[record.follows], unit)
        for record, unit in zip(records, units, strict=True)
        if record.follows and unit_of.get(record.follows, unit) != unit
    ]
    if not links:
        return units
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(units)
    for link in links:
        linked.merge(*link)
    names: dict[_Unit, _Unit] = {}
    return [names.setdefault(linked[unit], unit) for unit in units]


def _scores(measure: Measure, rows: Sequence[int], unit_of_row: list[int]) -> np.ndarray:
    """Returns the score of the original data, followed by the score of each resample."""
    counts, size = measure.counts(rows), max(unit_of_row) + 1
    by_unit = np.zeros((size, counts.shape[1]))
    np.add.at(by_unit, unit_of_row, counts)
    generator = np.random.RandomState(0)  # numpy keeps this stream the same between versions
    sums, at_once = [by_unit.sum(axis=0, keepdims=True)], max(1, _DRAWS_AT_ONCE // size)
    for start in range(0, RESAMPLES, at_once):
        number = min(at_once, RESAMPLES - start)
        draws = generator.randint(size, size=(number, size)) + size * np.arange(number)[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=number * size).reshape(number, size)
        sums.append(times_drawn @ by_unit)
    return measure.score(np.concatenate(sums))


def _tail(units: int) -> float:
    """Returns the tail probability: 2.5%, reduced with Student's t when there are few units.

    With few units, the plain percentile interval is too narrow.
    """
    from scipy.special import stdtrit

    return NormalDist().cdf((units / (units - 1)) ** 0.5 * stdtrit(units - 1, 0.025))


def _wilson_interval(share: float, size: float) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a proportion. `size` is the effective sample size."""
    weight = NormalDist().inv_cdf(0.975) ** 2 / size
    reach = (weight * share * (1 - share) + weight**2 / 4) ** 0.5
    low, high = ((share + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts frame9 before frame10."""
    parts = re.split(r'(\d+)', name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

"""95% bootstrap intervals over whole drives, videos or clips, since their errors are correlated.

Over several training seeds, an interval also covers their spread.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import hypot
from statistics import NormalDist, stdev
from typing import NamedTuple

import numpy as np

from hopmm.errors import UserError, require_positive_int
from hopmm.evaluation.benchmarks import is_benchmark
from hopmm.evaluation.measure import Measure
from hopmm.readers import Record
from hopmm.readers.groups import link, name_groups, natural_order, number_groups

RESAMPLES = 2000

_FEW_UNITS = 15
_DRAWS_AT_ONCE = 4_000_000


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
        return format_estimate(self)


@dataclass(frozen=True)
class Resampling:
    """Chooses the unit that the bootstrap resamples, which should be independent of the others.

    Args:
        unit: `clip` or `drive`. By default it is a row's drive, or else its video, or else its
            clip; a benchmark's own protocol, and a `block`, use clips. A conversation is never
            divided: the units of its turns are one.
        block: The number of consecutive clips of a drive or a video that form one unit. Clips are
            ordered by their names.
    """

    unit: str | None = None
    block: int = 1

    def __post_init__(self) -> None:
        require_positive_int('block', self.block)
        if self.unit not in (None, 'clip', 'drive') or (self.unit == 'drive' and self.block > 1):
            raise UserError("resample by unit 'drive', or by 'clip' with or without a block")

    def name(self, records: Sequence[Record]) -> str:
        """Says what the records' units are, as in `videos`."""
        if self.block > 1:
            return f'blocks of {self.block} clips'
        return 'clips' if self._takes_clips(records) else name_groups(records)

    def units(self, records: Sequence[Record]) -> Sequence[Hashable]:
        """Each record's unit."""
        if self.unit == 'drive':
            for record in records:
                if record.drive is None:
                    raise UserError(f'{record.origin}: no "drive" to resample by')
        if not self._takes_clips(records):
            return number_groups(records)
        clips = link(records, lambda record: [(record.drive, record.clip_key)])
        if self.block == 1:
            return clips
        firsts = dict(zip(clips[::-1], records[::-1], strict=True))
        blocks, counts = {}, Counter[str | None]()
        for clip in sorted(firsts, key=lambda clip: natural_order(str(firsts[clip].clip_key))):
            recording = firsts[clip].drive or firsts[clip].footage.video
            blocks[clip] = recording, counts[recording] // self.block
            counts[recording] += 1
        return [blocks[clip] for clip in clips]

    def _takes_clips(self, records: Sequence[Record]) -> bool:
        return self.unit == 'clip' or self.block > 1 or (not self.unit and is_benchmark(records))


def format_estimate(score: Estimate, decimals: int = 2, sign: str = '') -> str:
    """As in `1.50 [0.25, 2.75]`. With the `sign` `+`, a positive value shows it."""
    value, low, high = score
    if np.isnan(value):
        return '-'
    interval = '' if low is None else f' [{low:.{decimals}f}, {high:.{decimals}f}]'
    return f'{value:{sign}.{decimals}f}{interval}'


def estimate(
    measure: Measure,
    rows: Sequence[int],
    units: Sequence[Hashable],
    scale: float = 100,
    minus: Measure | None = None,
) -> Estimate:
    """Scores these rows, with an interval. With `minus`, it estimates the paired difference."""
    from scipy.special import stdtrit

    numbers: dict[Hashable, int] = {}
    unit_of_row = [numbers.setdefault(units[row], len(numbers)) for row in rows]
    scores = _scores(measure, rows, unit_of_row)
    if minus is not None:
        scores = scores - _scores(minus, rows, unit_of_row)
    value, resampled = scores[0], scores[1:]
    resampled = resampled[~np.isnan(resampled)]  # AUROC has none where one class is missing
    if len(numbers) < 2 or not len(resampled):
        return Estimate(float(scale * value), None, None)
    count = len(numbers)
    # A bootstrap's spread is too small with few units, by this factor and by Student's t.
    reach = (count / (count - 1)) ** 0.5 * stdtrit(count - 1, 0.975)
    tail = NormalDist().cdf(-reach)
    low, high = np.quantile(resampled, [tail, 1 - tail])
    is_few = count < _FEW_UNITS
    if measure.is_share and minus is None:
        # Near 0 or 1 the bootstrap interval is too narrow, so it is widened to Wilson's.
        varies = resampled.var() > 1e-15
        size = value * (1 - value) / resampled.var() if varies else count
        z = reach if is_few and varies else NormalDist().inv_cdf(0.975)
        least, most = _wilson_interval(value, min(size, len(rows)), z)
        low, high = min(low, least), max(high, most)
    elif is_few:  # no resample lies outside the units' own scores, but the truth may
        spread = reach * resampled.std()
        low, high = min(low, value - spread), max(high, value + spread)
        if measure.is_share or (minus is None and measure.is_fraction):
            low, high = max(low, 0 if minus is None else -1), min(high, 1)
    return Estimate(*(float(scale * number) for number in (value, low, high)))


def estimate_over_seeds(
    measures: Sequence[Measure],
    rows: Sequence[int],
    units: Sequence[Hashable],
    scale: float = 100,
    minus: Sequence[Measure] | None = None,
) -> Estimate:
    """Estimates the mean score over seeds, or its difference from `minus` with the same seeds.

    Bootstrapping three seeds would give far too narrow an interval, so seeds use Student's t. That
    interval's half-width and the bootstrap's over the units are added in quadrature.
    """
    from scipy.special import stdtrit

    other = _mean(minus) if minus else None
    value, low, high = estimate(_mean(measures), rows, units, scale, other)
    if low is None or high is None or len(measures) == 1:
        return Estimate(value, low, high)
    scores = scores_by_seed(measures, rows, scale)
    if minus:
        scores = scores - scores_by_seed(minus, rows, scale)
    reach = stdtrit(len(scores) - 1, 0.975) * stdev(scores) / len(scores) ** 0.5
    low, high = value - hypot(value - low, reach), value + hypot(high - value, reach)
    if measures[0].is_share:
        low, high = max(low, -scale if minus else 0), min(high, scale)
    return Estimate(value, low, high)


def scores_by_seed(measures: Sequence[Measure], rows: Sequence[int], scale: float) -> np.ndarray:
    return scale * np.array([each.raw_score(rows) for each in measures])


def _scores(measure: Measure, rows: Sequence[int], unit_of_row: list[int]) -> np.ndarray:
    """Returns the score of the original data, followed by the score of each resample."""
    from scipy.sparse import csr_array

    size = max(unit_of_row) + 1
    members = csr_array((np.ones(len(rows)), (unit_of_row, np.arange(len(rows)))))
    by_unit = members @ measure.counts(rows)
    generator = np.random.RandomState(0)  # numpy keeps this stream the same between versions
    scores = [measure.score(np.ones((1, size)) @ by_unit)]
    at_once = max(1, _DRAWS_AT_ONCE // max(by_unit.shape))
    for start in range(0, RESAMPLES, at_once):
        number = min(at_once, RESAMPLES - start)
        draws = generator.randint(size, size=(number, size)) + size * np.arange(number)[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=number * size).reshape(number, size)
        scores.append(measure.score(times_drawn @ by_unit))
    return np.concatenate(scores)


def _wilson_interval(share: float, size: float, z: float) -> tuple[float, float]:
    """Returns Wilson's interval for a proportion. `size` is the effective sample size."""
    weight = z**2 / size
    reach = (weight * share * (1 - share) + weight**2 / 4) ** 0.5
    low, high = ((share + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def _mean(measures: Sequence[Measure]) -> Measure:
    mean = Measure.combined(lambda *scores: np.mean(scores, axis=0), *measures)
    return replace(mean, is_share=measures[0].is_share, is_fraction=measures[0].is_fraction)

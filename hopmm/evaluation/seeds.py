"""Intervals over both the test's units and the training seeds."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import hypot
from statistics import stdev

import numpy as np

from hopmm.evaluation.bootstrap import Estimate, estimate
from hopmm.evaluation.measure import Measure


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


def _mean(measures: Sequence[Measure]) -> Measure:
    mean = Measure.combined(lambda *scores: np.mean(scores, axis=0), *measures)
    return replace(mean, is_share=measures[0].is_share, is_fraction=measures[0].is_fraction)

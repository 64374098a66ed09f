import numpy as np
import pytest
from scipy.stats import ttest_rel

from hopmm.evaluation.bootstrap import estimate, estimate_over_seeds
from hopmm.evaluation.measure import Measure

ROWS = range(120)
UNITS = [row // 4 for row in ROWS]


def test_one_seed_gives_the_interval_over_clips():
    a, b = (Measure.share(np.random.default_rng(n).random(120) < 0.7) for n in (0, 1))
    assert estimate_over_seeds([a], ROWS, UNITS) == estimate(a, ROWS, UNITS)
    assert estimate_over_seeds([a], ROWS, UNITS, minus=[b]) == estimate(a, ROWS, UNITS, minus=b)


def test_where_only_the_seeds_vary_it_is_the_paired_t_interval():
    a, b = [0.7, 0.74, 0.69], [0.66, 0.65, 0.68]
    first, second = ([Measure.mean([score] * 120) for score in scores] for scores in (a, b))
    found = estimate_over_seeds(first, ROWS, UNITS, 1, second)
    assert found == pytest.approx([np.mean(a) - np.mean(b), *ttest_rel(a, b).confidence_interval()])


@pytest.mark.parametrize(('of_seeds', 'of_clips'), [(0.1, 0), (0, 0.2), (0.05, 0.1)])
def test_a_difference_that_is_chance_is_seldom_called_real(of_seeds, of_clips):
    rng = np.random.default_rng(0)

    def variant():
        chance = 0.6 + rng.normal(0, of_seeds, (3, 1)) + rng.normal(0, of_clips, 30)[UNITS]
        return [Measure.share(row) for row in rng.random((3, 120)) < chance]

    found = [estimate_over_seeds(variant(), ROWS, UNITS, minus=variant()) for _ in range(100)]
    assert sum(each.low <= 0 <= each.high for each in found) >= 93

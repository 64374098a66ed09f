import numpy as np
import pytest
from scipy import stats

from hopmm import UserError
from hopmm.evaluation import Resampling, Scorer
from hopmm.evaluation.bootstrap import estimate
from hopmm.evaluation.measure import Measure
from hopmm.media import Footage
from tests.helpers import record


@pytest.mark.parametrize('clips', [12, 60])
def test_intervals_over_clips_cover_the_truth_and_those_over_questions_do_not(clips):
    generator = np.random.default_rng(0)
    rows, covered = range(clips * 8), np.zeros(2)
    for _ in range(300):
        chances = generator.beta(1.2, 0.8, clips).repeat(8)  # their mean is 0.6
        measure = Measure.share(generator.random(len(rows)) < chances)
        # Single questions are slow to resample, and their interval is the binomial one.
        value, low, high = estimate(measure, rows, [row // 8 for row in rows])
        binomial = 1.96 * np.sqrt(value * (100 - value) / len(rows))
        covered += [low <= 60 <= high, abs(value - 60) <= binomial]
    assert 0.92 <= covered[0] / 300 <= 0.98 and covered[1] / 300 < 0.8


@pytest.mark.parametrize('videos', [4, 12])
def test_the_default_interval_covers_the_truth_over_windows_of_videos(videos):
    records = [
        record(n, 'Yes.')._replace(footage=Footage.of([f'{n // 30}.mp4'], n % 30, n % 30 + 4))
        for n in range(videos * 30)
    ]
    generator, scorer, covered = np.random.default_rng(0), Scorer(records), []
    for _ in range(200):
        is_right = generator.random(len(records)) < generator.beta(3, 1, videos).repeat(30)
        card = scorer(np.where(is_right, 'Yes.', 'No.').tolist())
        covered.append(card.metrics['accuracy'].low <= 75 <= card.metrics['accuracy'].high)
    assert np.mean(covered) >= 0.92
    assert card.as_dict()['resampled'] == {'unit': 'videos', 'count': videos}


def test_a_benchmark_keeps_its_clips_where_other_tables_take_drives():
    records = [record(n, clip=str(n), drive=str(n // 2)) for n in range(4)]
    assert Resampling().units(records) == [0, 0, 1, 1]
    drama = [each._replace(fields={'benchmark': 'drama'}) for each in records]
    assert Resampling().units(drama) == Resampling('clip').units(records) == [0, 1, 2, 3]


def test_intervals_do_not_collapse_near_100():
    generator, rows = np.random.default_rng(0), range(24)
    runs = [estimate(Measure.share(generator.random(24) < 0.95), rows, rows) for _ in range(200)]
    assert np.mean([low <= 95 <= high for _, low, high in runs]) >= 0.92
    wilson = stats.binomtest(24, 24).proportion_ci(method='wilson')
    assert estimate(Measure.share([True] * 24), rows, rows, 1) == pytest.approx((1, *wilson))


def test_a_paired_difference_agrees_with_the_t_interval():
    generator = np.random.default_rng(1)
    a = generator.random(200)
    b = a + generator.normal(0.02, 0.05, 200)
    value, *ends = estimate(Measure.mean(b), range(200), range(200), 1, minus=Measure.mean(a))
    assert value == pytest.approx((b - a).mean())
    assert ends == pytest.approx(stats.ttest_rel(b, a).confidence_interval(), abs=6e-4)


def test_blocks_follow_the_clips_numbers_and_stay_inside_a_drive():
    places = [('a', 10), ('a', 8), ('b', 11), ('a', 9), ('a', 8), ('a', 11)]
    records = [record(n, clip=f'f{clip}', drive=drive) for n, (drive, clip) in enumerate(places)]
    blocks = [('a', 1), ('a', 0), ('b', 0), ('a', 0), ('a', 0), ('a', 1)]
    assert Resampling(block=2).units(records) == blocks
    assert Resampling('drive').units(records) == [0, 0, 1, 0, 0, 0]
    with pytest.raises(UserError, match='row 0: no "drive"'):
        Resampling('drive').units([record(0)])


def test_one_clip_gives_no_interval_and_says_so():
    card = Scorer([record(n, 'Yes.', clip='only') for n in range(2)])(['Yes.', 'No.'])
    assert card.metrics == {'accuracy': (50, None, None)} and 'only 1 clips' in card.notes[0]


def test_a_conversation_is_one_unit_with_all_that_shares_its_clips():
    turns = [('a', None), ('b', '0'), ('c', '1'), ('d', None), ('e', '3'), ('b', None), ('f', 'x')]
    records = [record(n, clip=clip, follows=follows) for n, (clip, follows) in enumerate(turns)]
    assert Resampling().units(records) == [0, 0, 0, 1, 1, 0, 2]
    assert [block for _, block in Resampling(block=2).units(records)] == [0, 0, 0, 0, 0, 0, 1]
    assert Resampling('drive').units([r._replace(drive=r.clip) for r in records]) == [
        0,
        0,
        0,
        1,
        1,
        0,
        2,
    ]

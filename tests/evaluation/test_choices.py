import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from hopmm.evaluation import Scorer
from tests.helpers import error_of, output_of, record, write_rows


def score(truths, probabilities, metrics=None, **labels):
    records = [record(n, truth, **labels) for n, truth in enumerate(truths)]
    answers = [max(own, key=own.get) if own else 'Free.' for own in probabilities]
    return Scorer(records, metrics)(answers, probabilities)


def area(scores, is_positive):
    positives, negatives = scores[is_positive], scores[~is_positive]
    return 100 * mannwhitneyu(positives, negatives).statistic / len(positives) / len(negatives)


def yes_or_no(chances):
    return [{'Yes.': p, 'No.': 1 - p} for p in chances]


@given(st.integers(0, 999), st.integers(6, 200), st.sampled_from([1, 6]), st.integers(2, 4))
def test_both_metrics_are_their_equations(seed, size, decimals, count):
    rng, names = np.random.default_rng(seed), np.array(list('abcd'[:count]))
    table = rng.dirichlet([0.5] * count, size).round(decimals)  # one decimal makes ties
    truths = names[np.arange(size) % count]
    card = score(truths, [dict(zip(names, row, strict=True)) for row in table])
    areas = [area(table[:, n], truths == name) for n, name in enumerate(names)]
    assert card.metrics['auroc'].value == pytest.approx(np.mean(areas))
    sure, right = table.max(1), names[table.argmax(1)] == truths
    bins = [np.minimum((sure * 10).astype(int), 9) == n for n in range(10)]
    gaps = [b.mean() * abs(right[b].mean() - sure[b].mean()) for b in bins if b.any()]
    assert card.metrics['ece'].value == pytest.approx(100 * sum(gaps))


def test_auroc_is_within_each_question_and_then_averaged():
    rng = np.random.default_rng(0)
    is_yes = np.concatenate([np.arange(90) >= 10, np.arange(30) < 3])
    questions = ['Is it dry?'] * 90 + ['Is it snowing?'] * 30
    records = [
        record(n, 'Yes.' if yes else 'No.')._replace(question=question)
        for n, (yes, question) in enumerate(zip(is_yes, questions, strict=True))
    ]

    def auroc(chances):
        return Scorer(records, ['auroc'])([''] * 120, yes_or_no(chances)).metrics['auroc'].value

    assert auroc([0.9] * 90 + [0.1] * 30) == pytest.approx(50)
    chances = rng.random(120) / 2 + is_yes / 4
    areas = [area(chances[own], is_yes[own]) for own in (slice(90), slice(90, None))]
    assert auroc(chances) == pytest.approx(np.mean(areas))


def test_the_interval_of_auroc_is_that_of_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    is_yes = rng.random(300) < 0.3
    chances = 1 / (1 + np.exp(-rng.normal(is_yes, 1)))
    _, low, high = score(np.where(is_yes, 'yes', 'no'), yes_or_no(chances)).metrics['auroc']
    draws = np.random.RandomState(0).randint(300, size=(2000, 300))  # hopmm's own
    areas = [area(chances[rows], is_yes[rows]) for rows in draws]
    assert [low, high] == pytest.approx(np.quantile(areas, [0.025, 0.975]), abs=0.15)


def test_what_has_no_auroc_says_so():
    card = score(['Yes.', 'Yes.', 'Free.'], [*yes_or_no([0.9, 0.2]), None])
    assert str(card.metrics['auroc']) == '-' and card.metrics['ece'].value == pytest.approx(45)
    assert (
        json.loads(json.dumps(card.as_dict(), allow_nan=False))['metrics']['auroc']['value'] is None
    )
    assert any('1 of 3 questions have no choices' in note for note in card.notes)
    assert card.left_out() == {'auroc': 3, 'ece': 1}
    assert '1 of 1 questions have no right answer among their choices' in (
        score(['Maybe.'], yes_or_no([0.5])).notes
    )


def test_files_are_scored_by_their_probabilities(tmp_path, capsys):
    truths = [dict(id=n, question='Go?', answer=['No.', 'Yes.'][n % 2]) for n in range(4)]
    references = ['--references', write_rows(tmp_path / 'truth.jsonl', truths), '--json']
    rows = [
        dict(id=n, answer='No.', probabilities=p)
        for n, p in enumerate(yes_or_no([0.1, 0.4, 0.3, 0.2]))
    ]
    chosen, free = write_rows(tmp_path / 'a.jsonl', rows), tmp_path / 'truth.jsonl'
    metrics = json.loads(output_of(capsys, 'score', chosen, *references))['metrics']
    assert list(metrics) == ['accuracy', 'auroc', 'ece'] and metrics['auroc']['value'] == 75
    assert list(json.loads(output_of(capsys, 'compare', free, chosen, *references))['metrics']) == [
        'accuracy'
    ]
    assert 'truth.jsonl has no "probabilities"' in error_of(
        capsys, 'score', free, *references, '--metrics', 'ece'
    )
    rows[2]['probabilities']['No.'] = 70
    write_rows(chosen, rows)
    assert 'line 3: the probability' in error_of(
        capsys, 'score', chosen, *references, '--metrics=ece'
    )
    scores = json.loads(output_of(capsys, 'score', chosen, *references))
    assert list(scores['metrics']) == ['accuracy'] and 'line 3' in scores['notes'][-1]

"""AUROC and the expected calibration error, for the probabilities of multiple-choice answers."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hopmm.evaluation.accuracy import is_exact, normalise
from hopmm.evaluation.measure import Measure, ratio
from hopmm.readers import Record

Probabilities = Sequence[Mapping[str, float] | None]
"""Each row's probability for each choice. None for an open question, which is left out."""
_Offers = dict[int, tuple[float, bool]]
"""For one choice of one question, maps each row to its probability and whether it is right."""

_CALIBRATION_BINS = 10
_RANK_BINS = 16


def auroc(probabilities: Probabilities, records: Sequence[Record]) -> Measure:
    """The one-vs-rest AUROC within each question, averaged over its choices and then the questions.

    Pooling the questions would reward knowing their usual answers. A question that always has the
    same answer has no AUROC, and is left out.
    """
    from scipy import sparse

    questions = _rankable_questions(probabilities, records)
    classes = [own for question in questions for own in question] or [{}]
    weights = np.array([1 / len(question) for question in questions for _ in question] or [1])
    covered = {row for own in classes for row in own}

    def counts(rows: Sequence[int]) -> np.ndarray:
        places = {row: place for place, row in enumerate(rows)}
        return sparse.hstack([_rank_counts(own, places) for own in classes], 'csr')

    return Measure(
        counts,
        partial(_mean_auroc, weights),
        is_fraction=True,
        left_out=lambda rows: [row for row in rows if row not in covered],
    )


def calibration_error(probabilities: Probabilities, records: Sequence[Record]) -> Measure:
    """ECE: the gap between accuracy and confidence in ten confidence bins, weighted by rows."""
    table = np.zeros((len(records), _CALIBRATION_BINS + 1))  # each bin's gap, then a count
    for row, (own, record) in enumerate(zip(probabilities, records, strict=True)):
        if own:
            answer = max(own, key=own.__getitem__)
            bin_ = min(int(own[answer] * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)
            table[row, [bin_, -1]] = is_exact(answer, record.references) - own[answer], 1
    return Measure(
        partial(np.take, table, axis=0),
        lambda sums: ratio(np.abs(sums[..., :-1]).sum(axis=-1), sums[..., -1]),
        is_fraction=True,
        left_out=lambda rows: [row for row in rows if not probabilities[row]],
    )


CHOICE_METRICS = {'auroc': auroc, 'ece': calibration_error}


def needs_choices(metrics: Sequence[str] | None) -> bool:
    return any(name in (metrics or ()) for name in CHOICE_METRICS)


def notes_on_choices(probabilities: Probabilities, records: Sequence[Record]) -> list[str]:
    rows = [(own, record) for own, record in zip(probabilities, records, strict=True) if own]
    ranked = sum(len(question[0]) for question in _rankable_questions(probabilities, records))
    counts = {
        'have no choices, and are left out of auroc and ece': len(records) - len(rows),
        'always have the same answer, and are left out of auroc': len(rows) - ranked,
        'have no right answer among their choices': sum(
            not any(is_exact(choice, record.references) for choice in own) for own, record in rows
        ),
    }
    return [f'{n} of {len(records)} questions {text}' for text, n in counts.items() if n]


def _rankable_questions(
    probabilities: Probabilities, records: Sequence[Record]
) -> list[list[_Offers]]:
    """Returns each question's choices that are right in some of its rows and wrong in others."""
    questions: dict[Hashable, dict[str, _Offers]] = defaultdict(lambda: defaultdict(dict))
    for row, (own, record) in enumerate(zip(probabilities, records, strict=True)):
        chances = {normalise(choice): chance for choice, chance in (own or {}).items()}
        offers = questions[normalise(record.question), frozenset(chances)]
        for choice, chance in chances.items():
            offers[choice][row] = chance, is_exact(choice, record.references)
    rankable = (
        [own for own in offers.values() if len({right for _, right in own.values()}) == 2]
        for offers in questions.values()
    )
    return list(filter(None, rankable))


def _rank_counts(offers: _Offers, places: Mapping[int, int]) -> Any:
    """Bins the rows by the rank of their probability, so that AUROC is a function of sums.

    Each bin counts its positives, its negatives, and the fraction of its negatives that each
    positive outranks. The sums give the exact AUROC of the rows, and approximate it for a resample.
    `places` maps each scored row to its place in the sparse result.
    """
    from scipy.sparse import coo_array

    rows = [row for row in offers if row in places]
    scores = np.array([offers[row][0] for row in rows])
    is_positive = np.array([offers[row][1] for row in rows], bool)
    bins = np.searchsorted(np.sort(scores), scores) * _RANK_BINS // max(len(scores), 1)
    outranked = np.zeros(len(rows))
    for bin_ in np.unique(bins[~is_positive]):
        negatives = np.sort(scores[(bins == bin_) & ~is_positive])
        own = (bins == bin_) & is_positive
        below, up_to = (np.searchsorted(negatives, scores[own], side) for side in ('left', 'right'))
        outranked[own] = (below + up_to) / 2 / len(negatives)  # a tie counts half
    values = np.concatenate([np.ones(len(rows)), outranked])
    columns = np.concatenate([bins + _RANK_BINS * ~is_positive, bins + 2 * _RANK_BINS])
    at = np.array([places[row] for row in rows] * 2, int), columns
    return coo_array((values, at), shape=(len(places), 3 * _RANK_BINS))


def _mean_auroc(weights: np.ndarray, sums: np.ndarray) -> np.ndarray:
    by_class = sums.reshape(*sums.shape[:-1], -1, 3, _RANK_BINS)
    positives, negatives, shares = np.moveaxis(by_class, -2, 0)  # each (..., classes, bins)
    in_order = positives * (negatives.cumsum(axis=-1) - negatives) + shares * negatives
    pairs = positives.sum(axis=-1) * negatives.sum(axis=-1)
    areas = ratio(in_order.sum(axis=-1), pairs)
    return ratio(np.nansum(areas * weights, axis=-1), (pairs > 0) @ weights)

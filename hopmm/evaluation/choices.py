"""AUROC and the expected calibration error, for the probabilities of multiple-choice answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from hopmm.evaluation.accuracy import is_correct, normalise
from hopmm.evaluation.measure import Measure, ratio
from hopmm.limits import MAX_CHOICES
from hopmm.readers import Record

Probabilities = Sequence[Mapping[str, float] | None]
"""Each row's probability for each choice. None for an open question, which is left out."""
References = Sequence[Sequence[str]]
_Offers = dict[int, tuple[float, bool]]
"""For one choice, maps each row that offers it to its probability and whether it is right."""

_CALIBRATION_BINS = 10
_RANK_BINS = 16


def auroc(probabilities: Probabilities, references: References) -> Measure:
    """The macro-averaged one-vs-rest AUROC. Each choice is scored on the rows that offer it.

    A choice that is right in all its rows, or in none, has no AUROC and is left out.
    """
    classes = _classes(probabilities, references)
    classes = classes if len(classes) <= MAX_CHOICES else []

    def counts(rows: Sequence[int]) -> np.ndarray:
        return np.hstack([_rank_counts(own, rows) for own in classes or [{}]])

    return Measure(counts, _mean_auroc)


def calibration_error(probabilities: Probabilities, references: References) -> Measure:
    """ECE: the gap between accuracy and confidence in ten confidence bins, weighted by rows."""
    table = np.zeros((len(references), _CALIBRATION_BINS + 1))  # each bin's gap, then a count
    for row, (own, right) in enumerate(zip(probabilities, references, strict=True)):
        if own:
            answer = max(own, key=own.__getitem__)
            bin_ = min(int(own[answer] * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)
            table[row, [bin_, -1]] = is_correct(answer, right) - own[answer], 1
    return Measure(
        partial(np.take, table, axis=0),
        lambda sums: ratio(np.abs(sums[..., :-1]).sum(axis=-1), sums[..., -1]),
    )


CHOICE_METRICS = {'auroc': auroc, 'ece': calibration_error}


def needs_choices(metrics: Sequence[str] | None) -> bool:
    return any(name in (metrics or ()) for name in CHOICE_METRICS)


def notes_on_choices(probabilities: Probabilities, records: Sequence[Record]) -> list[str]:
    references = [record.references for record in records]
    rows = [(own, right) for own, right in zip(probabilities, references, strict=True) if own]
    counts = {
        'have no choices, and are left out of auroc and ece': len(references) - len(rows),
        'have no right answer among their choices': sum(
            not any(is_correct(choice, right) for choice in own) for own, right in rows
        ),
    }
    notes = [f'{n} of {len(references)} questions {text}' for text, n in counts.items() if n]
    if not 0 < (classes := len(_classes(probabilities, references))) <= MAX_CHOICES:
        notes.append(
            f'auroc needs 1 to {MAX_CHOICES} choices that are right in some rows and wrong in '
            f'others, and there are {classes}'
        )
    elif len({r.question for r, own in zip(records, probabilities, strict=True) if own}) > 1:
        notes.append('auroc pools the questions, so it also rewards knowing their usual answers')
    return notes


def _classes(probabilities: Probabilities, references: References) -> list[_Offers]:
    offers: dict[str, _Offers] = defaultdict(dict)
    for row, (own, right) in enumerate(zip(probabilities, references, strict=True)):
        for choice, probability in (own or {}).items():
            offers[normalise(choice)][row] = probability, is_correct(choice, right)
    return [own for own in offers.values() if len({right for _, right in own.values()}) == 2]


def _rank_counts(offers: _Offers, rows: Sequence[int]) -> np.ndarray:
    """Bins the rows by the rank of their probability, so that AUROC is a function of sums.

    Each bin counts its positives, its negatives, and the fraction of its negatives that each
    positive outranks. The sums give the exact AUROC of `rows`, and approximate it for a resample.
    """
    counts = np.zeros((len(rows), 3, _RANK_BINS))
    places = np.array([place for place, row in enumerate(rows) if row in offers], int)
    scores = np.array([offers[rows[place]][0] for place in places])
    is_positive = np.array([offers[rows[place]][1] for place in places], bool)
    bins = np.searchsorted(np.sort(scores), scores) * _RANK_BINS // max(len(scores), 1)
    counts[places, np.where(is_positive, 0, 1), bins] = 1
    for bin_ in np.unique(bins[~is_positive]):
        negatives, own = (
            np.sort(scores[(bins == bin_) & ~is_positive]),
            (bins == bin_) & is_positive,
        )
        below, up_to = (np.searchsorted(negatives, scores[own], side) for side in ('left', 'right'))
        counts[places[own], 2, bin_] = (below + up_to) / 2 / len(negatives)  # a tie counts half
    return counts.reshape(len(rows), -1)


def _mean_auroc(sums: np.ndarray) -> np.ndarray:
    by_class = sums.reshape(*sums.shape[:-1], -1, 3, _RANK_BINS)
    positives, negatives, shares = np.moveaxis(by_class, -2, 0)  # each (..., classes, bins)
    in_order = positives * (negatives.cumsum(axis=-1) - negatives) + shares * negatives
    pairs = positives.sum(axis=-1) * negatives.sum(axis=-1)
    areas = ratio(in_order.sum(axis=-1), pairs)
    return ratio(np.nansum(areas, axis=-1), (pairs > 0).sum(axis=-1))

"""A metric's results for each row, from which its scores and intervals are computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Measure:
    """A metric's results for each row, in a form that can be resampled without scoring again.

    Each row has a vector of counts, and the score of any set of rows is a function of the sum of
    their vectors. A metric in `QA_METRICS` may return a measure. Build it with `share`, `mean` or
    `combined`.

    Examples:
        >>> from hopmm.evaluation import Measure
        >>> errors_in_metres = Measure.mean([2.0, None, 4.0], scale=1)
        >>> errors_in_metres.raw_score(range(3))
        3.0

        F1 is not a mean over rows, but it is a formula of three such means:

        >>> tp, fp, fn = map(Measure.mean, ([1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]))
        >>> f1 = Measure.combined(lambda tp, fp, fn: 2 * tp / (2 * tp + fp + fn), tp, fp, fn)
        >>> f1.raw_score(range(4))
        0.8
    """

    counts: Callable[[Sequence[int]], np.ndarray]
    """Maps `N` row indices to their counts, `(N, K)`, which may be a sparse array."""
    score: Callable[[np.ndarray], np.ndarray]
    """Maps summed counts, `(..., K)`, to raw scores, `(...)`. NaN means undefined."""
    is_share: bool = False
    """Whether each answer is simply right or wrong, so that the score is a proportion."""
    scale: float = 100
    """What the raw score is multiplied by when it is reported."""
    size: int | None = None
    """The number of rows, if it is known."""
    is_fraction: bool = False
    """Whether the raw score always lies between 0 and 1."""
    left_out: Callable[[Sequence[int]], list[int]] = lambda rows: []
    """Picks those of the given rows that the score does not cover."""

    @classmethod
    def share(cls, correct: Sequence[bool | None]) -> 'Measure':
        """Builds the measure of the proportion of correct answers, which is reported in percent.

        Args:
            correct: Whether each row's answer is right. None leaves the row out.

        Returns:
            A measure whose confidence interval also holds near 0% and 100%.
        """
        return replace(cls.mean(correct), is_share=True)

    @classmethod
    def mean(
        cls,
        values: Sequence[float | None] | Callable[[Sequence[int]], Sequence[float]],
        scale: float = 100,
    ) -> 'Measure':
        """Builds the measure of a metric that is the mean of one value per row.

        Args:
            values: The value of each row, where None leaves the row out. If the values depend on
                which rows are scored together, give a function from row indices to their values.
            scale: The factor by which the mean is multiplied when it is reported. Use 1 to keep
                the values' own unit.

        Returns:
            A measure whose raw score is the mean.
        """

        def counts(rows: Sequence[int]) -> np.ndarray:
            chosen = values(rows) if callable(values) else [values[row] for row in rows]
            pairs = [(0, 0) if value is None else (value, 1) for value in chosen]
            return np.array(pairs, float).reshape(-1, 2)

        def left_out(rows: Sequence[int]) -> list[int]:
            return [row for row, (_, count) in zip(rows, counts(rows), strict=True) if not count]

        return cls(
            counts,
            lambda sums: ratio(sums[..., 0], sums[..., 1]),
            scale=scale,
            size=None if callable(values) else len(values),
            is_fraction=not callable(values) and all(0 <= (value or 0) <= 1 for value in values),
            left_out=left_out,
        )

    @classmethod
    def combined(
        cls, formula: Callable[..., np.ndarray], *parts: 'Measure', scale: float = 100
    ) -> 'Measure':
        """Builds a measure from a formula of other measures, which are resampled together.

        Args:
            formula: A function that takes the raw score of each part, as NumPy arrays, and returns
                the combined raw score.
            *parts: The measures to combine. They must have the same number of rows.
            scale: The factor by which the result is multiplied when it is reported.

        Returns:
            A measure whose raw score is the formula's result, or NaN where that is not finite.
        """
        sizes = {part.size for part in parts} - {None}
        if len(sizes) > 1:
            raise ValueError(f'the parts have different numbers of rows: {sizes}')
        ends = np.cumsum([part.counts([0]).shape[1] for part in parts])

        def counts(rows: Sequence[int]) -> np.ndarray:
            each = [part.counts(rows) for part in parts]
            if all(isinstance(own, np.ndarray) for own in each):
                return np.hstack(each)
            from scipy import sparse

            return sparse.hstack(list(map(sparse.csr_array, each)), 'csr')

        def left_out(rows: Sequence[int]) -> list[int]:
            return sorted({row for part in parts for row in part.left_out(rows)})

        def score(sums: np.ndarray) -> np.ndarray:
            pieces = zip(parts, np.split(sums, ends[:-1], axis=-1), strict=True)
            with np.errstate(divide='ignore', invalid='ignore'):
                scores = formula(*(part.score(own) for part, own in pieces))
            return np.where(np.isfinite(scores), scores, np.nan)

        return cls(counts, score, False, scale, next(iter(sizes), None), left_out=left_out)

    def on_rows(self, members: Sequence[int]) -> 'Measure':
        """Extends a measure that covers only some rows of a table to the whole table.

        Args:
            members: The table's row index for each row of this measure.

        Returns:
            A measure that takes the table's row indices. It leaves the other rows out.
        """
        own_row = {row: index for index, row in enumerate(members)}

        def counts(rows: Sequence[int]) -> np.ndarray:
            own = self.counts([own_row[row] for row in rows if row in own_row])
            table = np.zeros((len(rows), own.shape[1]))
            table[[row in own_row for row in rows]] = own
            return table

        def left_out(rows: Sequence[int]) -> list[int]:
            skipped = set(self.left_out(range(len(members))))
            return [row for row in rows if row not in own_row or own_row[row] in skipped]

        return replace(self, counts=counts, size=None, left_out=left_out)

    def raw_score(self, rows: Sequence[int]) -> float:
        """Computes the score of some rows, without a confidence interval.

        Args:
            rows: The indices of the rows.

        Returns:
            The score before it is multiplied by `scale`, or NaN if it is undefined.
        """
        return float(self.score(self.counts(rows).sum(axis=0)))


class Verdicts(NamedTuple):
    """Whether each answer is right, as the HTML report shows it."""

    rule: str
    """The name of the rule or the judge that decided."""
    correct: Sequence[bool | None]
    """Whether each answer is right. None if the rule does not decide."""
    remarks: Sequence[str] = ()
    """A short text for each answer, such as the judge's mark."""


@dataclass
class Measurement:
    """Everything that one metric adds to a `Scorecard`.

    The built-in metrics return this. A metric in `QA_METRICS` returns a value for each row, a
    `Measure` or a dict of those, which hopmm wraps in a measurement.
    """

    measures: dict[str, Measure]
    """The measures, by the names under which they are reported."""
    notes: list[str] = field(default_factory=list)
    """Caveats to print below the scores."""
    verdicts: Verdicts | None = None
    """Whether each answer is right, if the metric decides that."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further top-level keys for the JSON file of scores."""


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divides, and returns NaN where `whole` is 0."""
    return part / np.where(whole > 0, whole, np.nan)

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Measure:
    """A metric on some answers, in a form that can be resampled without scoring them again.

    Each row has a vector of counts, and the score of any selection follows from their sum.
    """

    counts: Callable[[Sequence[int]], np.ndarray]
    """(rows, k) for these rows. CIDEr's depend on which rows are scored together."""
    score: Callable[[np.ndarray], np.ndarray]
    """From sums, (..., k), to scores, (...), on the metric's raw scale."""
    is_share: bool = False
    """Whether each answer is simply right or wrong."""

    @classmethod
    def share(cls, correct: Sequence[bool]) -> 'Measure':
        return replace(cls.mean(correct), is_share=True)

    @classmethod
    def mean(
        cls, values: Sequence[float] | Callable[[Sequence[int]], Sequence[float]]
    ) -> 'Measure':
        """For a metric that is the mean of a value for each row."""

        def counts(rows: Sequence[int]) -> np.ndarray:
            chosen = values(rows) if callable(values) else [values[row] for row in rows]
            return np.column_stack([chosen, np.ones(len(rows))])

        return cls(counts, lambda sums: sums[..., 0] / sums[..., 1])

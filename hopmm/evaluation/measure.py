from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Measure:
    """A metric on some answers, in a form that can be resampled without scoring them again.

    Each row has a vector of counts, and the score of any selection follows from their sum.
    """

    counts: Callable[[Sequence[int]], np.ndarray]
    """(rows, k) for these rows. CIDEr's depend on which rows are scored together."""
    score: Callable[[np.ndarray], np.ndarray]
    """From sums, (..., k), to scores, (...), on the metric's raw scale. NaN is undefined."""
    is_share: bool = False
    """Whether each answer is simply right or wrong."""
    scale: float = 100
    """What the raw score is multiplied by when it is reported."""
    size: int | None = None
    """How many rows it has values for, if that is known."""

    @classmethod
    def share(cls, correct: Sequence[bool | None]) -> 'Measure':
        return replace(cls.mean(correct), is_share=True)

    @classmethod
    def mean(
        cls,
        values: Sequence[float | None] | Callable[[Sequence[int]], Sequence[float]],
        scale: float = 100,
    ) -> 'Measure':
        """For a metric that is the mean of a value for each row. None leaves its row out."""

        def counts(rows: Sequence[int]) -> np.ndarray:
            chosen = values(rows) if callable(values) else [values[row] for row in rows]
            pairs = [(0, 0) if value is None else (value, 1) for value in chosen]
            return np.array(pairs, float).reshape(-1, 2)

        size = None if callable(values) else len(values)
        return cls(counts, lambda sums: ratio(sums[..., 0], sums[..., 1]), False, scale, size)

    @classmethod
    def combined(
        cls, formula: Callable[..., np.ndarray], *parts: 'Measure', scale: float = 100
    ) -> 'Measure':
        """A formula of the parts' raw scores, which are then resampled together."""
        sizes = {part.size for part in parts} - {None}
        if len(sizes) > 1:
            raise ValueError(f'the parts have different numbers of rows: {sizes}')
        ends = np.cumsum([part.counts([0]).shape[1] for part in parts])

        def counts(rows: Sequence[int]) -> np.ndarray:
            return np.hstack([part.counts(rows) for part in parts])

        def score(sums: np.ndarray) -> np.ndarray:
            pieces = zip(parts, np.split(sums, ends[:-1], axis=-1), strict=True)
            with np.errstate(divide='ignore', invalid='ignore'):
                scores = formula(*(part.score(own) for part, own in pieces))
            return np.where(np.isfinite(scores), scores, np.nan)

        return cls(counts, score, False, scale, next(iter(sizes), None))

    def on_rows(self, members: Sequence[int]) -> 'Measure':
        """This measure within a larger table, whose rows `members` are its rows 0, 1, 2, ..."""
        own_row = {row: index for index, row in enumerate(members)}

        def counts(rows: Sequence[int]) -> np.ndarray:
            own = self.counts([own_row[row] for row in rows if row in own_row])
            table = np.zeros((len(rows), own.shape[1]))
            table[[row in own_row for row in rows]] = own
            return table

        return replace(self, counts=counts, size=None)

    def raw_score(self, rows: Sequence[int]) -> float:
        return float(self.score(self.counts(rows).sum(axis=0)))


class Verdicts(NamedTuple):
    """What the report says of each answer."""

    rule: str
    correct: Sequence[bool | None]
    """None for an answer that the rule calls neither right nor wrong."""
    remarks: Sequence[str] = ()


@dataclass
class Measurement:
    """All that one metric adds to a scorecard."""

    measures: dict[str, Measure]
    notes: list[str] = field(default_factory=list)
    verdicts: Verdicts | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """Top-level keys for the scores' JSON."""


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan)

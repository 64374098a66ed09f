from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import nan
from typing import Any

from hopmm.errors import UserError
from hopmm.evaluation.benchmarks import Protocol
from hopmm.evaluation.bootstrap import Estimate, Resampling, estimate
from hopmm.evaluation.measure import Measure, Verdicts
from hopmm.readers import Record


@dataclass
class Scorecard:
    """The scores of one model's answers, as `Scorer` and `score_files` return them.

    For BDD-X, each action and its justification are joined into one row.

    Examples:
        >>> from hopmm.evaluation import Scorer
        >>> from hopmm.readers import read_records
        >>> records = read_records('test.jsonl')
        >>> scorer = Scorer(records)
        >>> perfect = scorer([record.references[0] for record in records])
        >>> perfect.by_tag['light']['accuracy'].value
        100.0
        >>> perfect.minus(scorer(['Unknown.'] * len(records)))['accuracy'].value
        100.0
        >>> list(perfect.as_dict())
        ['samples', 'metrics', 'tags', 'resampled', 'notes']
    """

    records: Sequence[Record]
    """The questions that were scored."""
    answers: Sequence[str]
    """The answer to each record, with `''` in place of a missing one."""
    correct: Sequence[bool]
    """Whether each answer is right, by `verdicts` where they decide and else by exact match."""
    measures: dict[str, Measure]
    """Each metric's results for each row, from which the scores and intervals are computed."""
    units: Sequence[Hashable]
    """The resampling unit, such as the clip, that each record belongs to."""
    resampling: Resampling
    """How the rows were grouped into `units`."""
    protocol: Protocol
    """The benchmark's conventions: its default metrics, their scales and the order of its tags."""
    notes: list[str] = field(default_factory=list)
    """Caveats about the scores, which are printed below them."""
    cut_answers: int | None = None
    """How many answers were cut at the length limit. None if their finish reasons are unknown."""
    verdicts: Verdicts | None = None
    """The verdicts of a judge or of DriveLM's rule, if one was used."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further keys of `as_dict`, such as `judge`."""

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        """Each metric's score over all the rows, with its 95% confidence interval."""
        return self._estimates(range(len(self.records)))

    @cached_property
    def unit_name(self) -> str:
        """What the `units` are, such as `drives`."""
        return self.resampling.name(self.records)

    @cached_property
    def rows_by_tag(self) -> dict[str, list[int]]:
        """The row indices of each tag. Mixed tables follow the tags, each as `table NAME`."""
        tags = sorted({record.tag for record in self.records if record.tag})
        rows: dict[str, list[int]] = {tag: [] for tag in (*self.protocol.tags, *tags)}
        for row, record in enumerate(self.records):
            if record.tag:
                rows[record.tag].append(row)
            if record.table:
                rows.setdefault(f'table {record.table}', []).append(row)
        return {tag: members for tag, members in rows.items() if members}

    @cached_property
    def by_tag(self) -> dict[str, dict[str, Estimate]]:
        """The scores and intervals of each tag's rows, as `by_tag[tag][metric]`."""
        return {tag: self._estimates(rows) for tag, rows in self.rows_by_tag.items()}

    def scale_of(self, metric: str) -> float:
        """Looks up the scale at which a metric is reported.

        Args:
            metric: The name of one of this card's metrics.

        Returns:
            The factor by which the raw score is multiplied, which is usually 100.
        """
        return 1 if metric in self.protocol.unscaled else self.measures[metric].scale

    def left_out(self, rows: Sequence[int] | None = None) -> dict[str, int]:
        """Counts the rows that each metric leaves out.

        Args:
            rows: The indices of the rows to look at. Defaults to all.

        Returns:
            The count for each metric that leaves out any.
        """
        rows = range(len(self.records)) if rows is None else rows
        counts = {name: len(measure.left_out(rows)) for name, measure in self.measures.items()}
        return {name: count for name, count in counts.items() if count}

    def covers_the_same(self, other: 'Scorecard', metric: str) -> bool:
        """Whether a metric leaves out the same rows on both cards, so that they can be compared."""
        rows = range(len(self.records))
        return self.measures[metric].left_out(rows) == other.measures[metric].left_out(rows)

    def minus(self, other: 'Scorecard', strict: bool = True) -> dict[str, Estimate]:
        """Compares two models with a paired bootstrap.

        Args:
            other: The other model's card. It must come from the same `Scorer`.
            strict: Whether a metric that leaves out other rows there is an error, or gives NaN.

        Returns:
            For each metric, this card's score minus the other's, with its 95% confidence interval.
        """
        if unshared := self.measures.keys() ^ other.measures.keys():
            raise UserError(f'only one of the two models has a value for {min(unshared)}')
        differences = self._estimates(range(len(self.records)), other)
        for name in (name for name in self.measures if not self.covers_the_same(other, name)):
            if strict:
                counts = [card.left_out().get(name, 0) for card in (other, self)]
                raise UserError(
                    f'{name} leaves out different rows of the two models, {counts[0]} and '
                    f'{counts[1]} of {len(self.records)}, so they cannot be compared; have it give '
                    'every row a value, or name other --metrics'
                )
            differences[name] = Estimate(nan, None, None)
        return differences

    def as_dict(self) -> dict[str, Any]:
        """Converts the scores to plain values that can be saved as JSON.

        Returns:
            A dict with the keys `samples`, `metrics`, `tags`, `resampled` and `notes`, the keys of
                `details`, and `cut_answers` if that is known. Each metric is a dict of `value`,
                `low` and `high`, with `left_out` if it leaves out rows.
        """

        def section(rows: Sequence[int], estimates: dict[str, Estimate]) -> dict[str, Any]:
            metrics = {n: {**e._asdict(), 'value': e.defined_value} for n, e in estimates.items()}
            for name, count in self.left_out(rows).items():
                metrics[name]['left_out'] = count
            return {'samples': len(rows), 'metrics': metrics}

        return {
            **section(range(len(self.records)), self.metrics),
            'tags': {t: section(self.rows_by_tag[t], e) for t, e in self.by_tag.items()},
            'resampled': {'unit': self.unit_name, 'count': len(set(self.units))},
            **({} if self.cut_answers is None else {'cut_answers': self.cut_answers}),
            **self.details,
            'notes': self.notes,
        }

    def _estimates(
        self, rows: Sequence[int], other: 'Scorecard | None' = None
    ) -> dict[str, Estimate]:
        return {
            name: estimate(
                measure,
                rows,
                self.units,
                scale=self.scale_of(name),
                minus=other.measures[name] if other else None,
            )
            for name, measure in self.measures.items()
        }

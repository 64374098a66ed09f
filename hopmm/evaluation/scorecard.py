from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hopmm.evaluation.benchmarks import Protocol
from hopmm.evaluation.bootstrap import Estimate, Resampling, estimate
from hopmm.evaluation.measure import Measure, Verdicts
from hopmm.readers import Record


@dataclass
class Scorecard:
    """One model's answers, measured. BDD-X's turns are joined here."""

    records: Sequence[Record]
    answers: Sequence[str]
    correct: Sequence[bool]
    """By `verdicts` where they give one, else by exact match."""
    measures: dict[str, Measure]
    units: Sequence[Hashable]
    resampling: Resampling
    protocol: Protocol
    notes: list[str] = field(default_factory=list)
    cut_answers: int | None = None
    """How many were cut at the length limit, if the answers say how they ended."""
    verdicts: Verdicts | None = None
    """Those of a judge or of DriveLM's rule, if one has run."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further keys of `as_dict`, such as `judge`."""

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        return self._estimates(range(len(self.records)))

    @cached_property
    def rows_by_tag(self) -> dict[str, list[int]]:
        """Each of several mixed tables follows the tags, as `table NAME`."""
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
        return {tag: self._estimates(rows) for tag, rows in self.rows_by_tag.items()}

    def scale_of(self, metric: str) -> float:
        return 1 if metric in self.protocol.unscaled else self.measures[metric].scale

    def minus(self, other: 'Scorecard') -> dict[str, Estimate]:
        """The paired differences from another card of the same `Scorer`."""
        return self._estimates(range(len(self.records)), other)

    def as_dict(self) -> dict[str, Any]:
        def section(samples: int, estimates: dict[str, Estimate]) -> dict[str, Any]:
            metrics = {n: {**e._asdict(), 'value': e.defined_value} for n, e in estimates.items()}
            return {'samples': samples, 'metrics': metrics}

        return {
            **section(len(self.records), self.metrics),
            'tags': {t: section(len(self.rows_by_tag[t]), e) for t, e in self.by_tag.items()},
            'resampled': {'unit': str(self.resampling), 'count': len(set(self.units))},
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

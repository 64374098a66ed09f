"""The `Scorer`, which runs the metrics, and the `Scorecard` that it returns."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import nan
from typing import Any

from hopmm.errors import UserError, some_of
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.benchmarks import Protocol, protocol_of, scored_pairs
from hopmm.evaluation.bootstrap import Estimate, Resampling, estimate
from hopmm.evaluation.choices import CHOICE_METRICS, Probabilities
from hopmm.evaluation.lingo_judge import LINGO_JUDGE
from hopmm.evaluation.llm_judge import LLMJudge
from hopmm.evaluation.measure import Measure, Verdicts
from hopmm.evaluation.metrics import MetricInputs, measure_choices, prepare_metrics
from hopmm.readers import Record

_ASK_THE_LLM_JUDGE = {'llm_judge', 'drivelm'}
_GIVE_VERDICTS = ('lingo_judge', 'llm_judge', 'drivelm')  # the first that has run decides
_FEW_UNITS = 10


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


class Scorer:
    """Scores a model's answers against the references, with 95% confidence intervals.

    The constructor loads what the metrics need and refuses any metric that cannot run, so create
    the scorer before a long inference run. One scorer can score several models.

    Args:
        records: The questions. Each must have at least one reference.
        metrics: Names from `METRIC_NAMES` or from the registry `QA_METRICS`. The default is the
            benchmark's own metrics, or else `accuracy`, with `token_f1` for sentences. To these
            defaults, `llm_judge` is added if an LLM judge is given and no other metric uses it, and
            `auroc` and `ece` are added if the answers come with probabilities.
        resampling: The unit that the confidence intervals resample. By default it is a drive, or
            else a video, or else a clip.
        judge: The Hugging Face name or the folder of Lingo-Judge.
        llm_judge: The LLM that marks the answers for the metrics `llm_judge` and `drivelm`.

    Examples:
        >>> from hopmm.evaluation import Scorer
        >>> from hopmm.readers import read_records
        >>> records = read_records('test.jsonl')
        >>> answers = [record.references[0] for record in records[:3]] + ['Unknown.'] * 3
        >>> card = Scorer(records, ['accuracy'])(answers)
        >>> value, low, high = card.metrics['accuracy']
        >>> value
        50.0
    """

    def __init__(
        self,
        records: Sequence[Record],
        metrics: Sequence[str] | None = None,
        resampling: Resampling | None = None,
        judge: str = LINGO_JUDGE,
        llm_judge: LLMJudge | None = None,
    ) -> None:
        for record in records:
            if not record.references:
                raise UserError(f'{record.origin}: "answer" is missing, so it cannot be scored')
        self.records = records
        self.protocol = protocol_of(records)
        self.metrics = [metrics] if isinstance(metrics, str) else metrics or self.protocol.metrics
        self._has_default_metrics = not metrics
        if llm_judge and _ASK_THE_LLM_JUDGE.isdisjoint(self.metrics):
            if metrics:
                raise UserError(
                    'a judge is given, and no metric asks it; add llm_judge to the metrics'
                )
            self.metrics = ['llm_judge', *self.metrics]
        self.resampling = resampling or Resampling()
        self._scored = [record for record, _ in scored_pairs(records, [''] * len(records))]
        self._units = self.resampling.units(self._scored)
        inputs = MetricInputs(self._scored, judge, llm_judge)
        self._functions = prepare_metrics(self.metrics, inputs)
        self.llm_judge = llm_judge

    def __call__(
        self, answers: Sequence[str | None], probabilities: Probabilities = ()
    ) -> Scorecard:
        """Scores one model's answers.

        Args:
            answers: The answer to each record, in order. None is a missing answer, which counts as
                wrong whatever a judge would say.
            probabilities: For each record, a dict with the probability of each choice, or None if
                the question has no choices. `auroc` and `ece` need them.

        Returns:
            The scores, overall and for each tag.
        """
        given = [text for _, text in scored_pairs(self.records, answers)]
        scored = Answers(self._scored, given, self._of_scored_rows(probabilities))
        found = {name: function(scored) for name, function in self._functions.items()}
        if self._has_default_metrics and any(probabilities):
            found |= {name: measure_choices(name, scored) for name in CHOICE_METRICS}
        notes = self._interval_notes()
        if None in given:
            notes.append(f'{given.count(None)} missing answers count as wrong')
        notes += dict.fromkeys(note for each in found.values() for note in each.notes)
        judged = (found[name].verdicts for name in _GIVE_VERDICTS if name in found)
        verdicts, correct = next(judged, None), scored.exact_matches
        if verdicts:
            pairs = zip(verdicts.correct, correct, strict=True)
            correct = [match if verdict is None else verdict for verdict, match in pairs]
        measures = {name: own for each in found.values() for name, own in each.measures.items()}
        if len(measures) < sum(len(each.measures) for each in found.values()):
            raise UserError(f'two of the metrics {", ".join(found)} report the same name')
        return Scorecard(
            self._scored,
            scored.texts,
            correct,
            measures,
            self._units,
            self.resampling,
            self.protocol,
            notes,
            verdicts=verdicts,
            details={key: value for each in found.values() for key, value in each.details.items()},
        )

    def _of_scored_rows(self, probabilities: Probabilities) -> Probabilities:
        """Aligns the probabilities with the scored rows. A joined BDD-X row has none."""
        own = dict(zip(map(id, self.records), probabilities, strict=False))
        return [own.get(id(record)) for record in self._scored]

    def _interval_notes(self) -> list[str]:
        name = self.resampling.name(self._scored)
        if (count := len(set(self._units))) < _FEW_UNITS:
            return [f'only {count} {name} to resample; more would give a better interval']
        tagged = {(r.tag, unit) for r, unit in zip(self._scored, self._units, strict=True) if r.tag}
        few = [
            tag for tag, count in Counter(tag for tag, _ in tagged).items() if count < _FEW_UNITS
        ]
        return [f'under {_FEW_UNITS} {name}: {some_of(few, 20)}'] * bool(few)

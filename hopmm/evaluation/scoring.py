from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from hopmm.errors import UserError, some_of
from hopmm.evaluation.accuracy import is_correct
from hopmm.evaluation.benchmarks import Protocol, protocol_of, scored_pairs
from hopmm.evaluation.bootstrap import Estimate, Resampling, estimate
from hopmm.evaluation.captions import Captions, require_meteor, require_spice
from hopmm.evaluation.choices import CHOICE_METRICS, Probabilities, notes_on_choices
from hopmm.evaluation.java import import_coco, java_version
from hopmm.evaluation.lingo_judge import LINGO_JUDGE, MAX_TOKENS, LingoJudge
from hopmm.evaluation.measure import Measure
from hopmm.evaluation.tokenizing import lacks_word_spaces, tokenize_with_java, tokenize_with_python
from hopmm.readers import Record

_CAPTION_METRICS: dict[str, Callable[[Captions], Measure]] = {
    **{f'bleu_{order}': partial(Captions.bleu, order=order) for order in (1, 2, 3, 4)},
    'meteor': Captions.meteor,
    'rouge_l': Captions.rouge_l,
    'cider': Captions.cider,
    'spice': Captions.spice,
}
METRIC_NAMES = ('accuracy', 'lingo_judge', *_CAPTION_METRICS, *CHOICE_METRICS)
_FEW_UNITS = 10


@dataclass
class Scorecard:
    """One model's answers, measured. BDD-X's turns are joined here."""

    records: Sequence[Record]
    answers: Sequence[str]
    correct: Sequence[bool]
    """By Lingo-Judge if it has run, else by exact match."""
    measures: dict[str, Measure]
    units: Sequence[Hashable]
    resampling: Resampling
    protocol: Protocol
    notes: list[str] = field(default_factory=list)
    cut_answers: int | None = None
    """How many were cut at the length limit, if the answers say how they ended."""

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
                scale=1 if name in self.protocol.unscaled else 100,
                minus=other.measures[name] if other else None,
            )
            for name, measure in self.measures.items()
        }


class Scorer:
    """Scores answers to these records. Making it finds any metric that cannot run.

    Args:
        metrics: From `METRIC_NAMES`. By default the benchmark's own, or else `accuracy`; and for
            answers that come with probabilities, `auroc` and `ece` too.
        judge: Lingo-Judge's hub name or folder.
    """

    def __init__(
        self,
        records: Sequence[Record],
        metrics: Sequence[str] | None = None,
        resampling: Resampling | None = None,
        judge: str = LINGO_JUDGE,
    ) -> None:
        for record in records:
            if not record.references:
                raise UserError(f'{record.origin}: "answer" is missing, so it cannot be scored')
        self.records = records
        self.protocol = protocol_of(records)
        self.metrics = [metrics] if isinstance(metrics, str) else metrics or self.protocol.metrics
        self._has_default_metrics = not metrics
        self.resampling = resampling or Resampling()
        self._scored = [record for record, _ in scored_pairs(records, [''] * len(records))]
        self._units = self.resampling.units(self._scored)
        _require(self.metrics)
        self._judge = LingoJudge(judge) if 'lingo_judge' in self.metrics else None

    def __call__(
        self, answers: Sequence[str | None], probabilities: Probabilities = ()
    ) -> Scorecard:
        """One answer for each record. None, a missing one, is wrong whatever a judge would say."""
        wanted = [
            *self.metrics,
            *(CHOICE_METRICS if self._has_default_metrics and any(probabilities) else ()),
        ]
        joined = [text for _, text in scored_pairs(self.records, answers)]
        texts, present = [text or '' for text in joined], [text is not None for text in joined]
        references = [record.references for record in self._scored]
        notes = self._interval_notes()
        if not all(present):
            notes.append(f'{present.count(False)} missing answers count as wrong')

        matches = map(is_correct, texts, references)
        correct = [p and match for p, match in zip(present, matches, strict=True)]
        measures = {'accuracy': Measure.share(correct)}
        if self._judge is not None:
            logits, cut = self._judge.logits([r.question for r in self._scored], references, texts)
            correct = [p and logit > 0 for p, logit in zip(present, logits, strict=True)]
            measures['lingo_judge'] = Measure.share(correct)
            inputs = sum(map(len, references))
            notes.append(f'lingo_judge: {cut} of {inputs} inputs were cut at {MAX_TOKENS} tokens')
        if names := [name for name in self.metrics if name in _CAPTION_METRICS]:
            if java_version() is None:
                notes.append('no Java: a Python tokenizer stood in, so scores may differ slightly')
            rows = zip(texts, references, strict=True)
            if unspaced := sum(any(map(lacks_word_spaces, (text, *own))) for text, own in rows):
                notes.append(
                    f'caption metrics need spaces between words, and {unspaced} of {len(texts)} '
                    'samples have text without them; segment the answers and the references'
                )
            tokenize = tokenize_with_java if java_version() else tokenize_with_python
            captions = Captions(texts, references, tokenize)
            measures.update({name: _CAPTION_METRICS[name](captions) for name in names})
        if names := [name for name in wanted if name in CHOICE_METRICS]:
            chances = self._of_scored_rows(probabilities)
            if not any(chances):
                raise UserError(
                    f'{names[0]} needs the probabilities of choices, and there are none'
                )
            measures.update({name: CHOICE_METRICS[name](chances, references) for name in names})
            notes += notes_on_choices(chances, self._scored)
        measures = {name: measures[name] for name in wanted}
        return Scorecard(
            self._scored,
            texts,
            correct,
            measures,
            self._units,
            self.resampling,
            self.protocol,
            notes,
        )

    def _of_scored_rows(self, probabilities: Probabilities) -> Probabilities:
        """A row that BDD-X joins from two turns has none."""
        own = dict(zip(map(id, self.records), probabilities, strict=False))
        return [own.get(id(record)) for record in self._scored]

    def _interval_notes(self) -> list[str]:
        if (count := len(set(self._units))) < _FEW_UNITS:
            return [f'only {count} {self.resampling} to resample, so the intervals are unreliable']
        notes = []
        tagged = {(r.tag, unit) for r, unit in zip(self._scored, self._units, strict=True) if r.tag}
        if few := [tag for tag, n in Counter(tag for tag, _ in tagged).items() if n < _FEW_UNITS]:
            notes.append(
                f'under {_FEW_UNITS} {self.resampling}, and so unreliable: {some_of(few, 20)}'
            )
        are_stills = all(len(r.footage.images) == 1 and r.drive for r in self._scored)
        if are_stills and self.resampling == Resampling():
            notes.append('each clip is one frame of a drive; if neighbours look alike, set `block`')
        return notes


def _require(metrics: Sequence[str]) -> None:
    for name in metrics:
        if name not in METRIC_NAMES:
            raise UserError(f'unknown metric {name!r}; the metrics are {", ".join(METRIC_NAMES)}')
    if any(name in _CAPTION_METRICS for name in metrics):
        import_coco('bleu.bleu_scorer')
    if 'meteor' in metrics:
        require_meteor()
    if 'spice' in metrics:
        require_spice()

from collections import Counter
from collections.abc import Sequence

from hopmm.errors import UserError, some_of
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.benchmarks import protocol_of, scored_pairs
from hopmm.evaluation.bootstrap import Resampling
from hopmm.evaluation.choices import CHOICE_METRICS, Probabilities
from hopmm.evaluation.lingo_judge import LINGO_JUDGE
from hopmm.evaluation.llm_judge import LLMJudge
from hopmm.evaluation.metrics import measure_choices, prepare_metric
from hopmm.evaluation.plugins import plugin_metrics
from hopmm.evaluation.scorecard import Scorecard
from hopmm.readers import Record

_ASK_THE_LLM_JUDGE = {'llm_judge', 'drivelm'}
_GIVE_VERDICTS = ('lingo_judge', 'llm_judge', 'drivelm')  # the first that has run decides
_FEW_UNITS = 10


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
        plugins = plugin_metrics(self.metrics)
        self._functions = {
            name: plugins.get(name) or prepare_metric(name, self._scored, judge, llm_judge)
            for name in self.metrics
        }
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

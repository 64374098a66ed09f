"""The metrics that a config's evaluators name."""

from collections.abc import Mapping, Sequence
from math import isnan
from pathlib import Path
from statistics import fmean
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from hopmm.engine.processes import on_main_process
from hopmm.errors import UserError
from hopmm.evaluation import Estimate, Resampling, Scorecard, Scorer
from hopmm.evaluation.lingo_judge import LINGO_JUDGE
from hopmm.evaluation.llm_judge import WORKERS, optional_judge
from hopmm.evaluation.predictions import count_cut, notes_on_cuts
from hopmm.evaluation.tables import as_columns, probe_table, summary
from hopmm.media import VideoSampling
from hopmm.readers import Record
from hopmm.registry import METRICS
from hopmm.structures import Prediction, Sample
from hopmm.visualization.reports import write_report

_ENDINGS = ('', '_low', '_high', '_left_out')


@METRICS.register_module()
class QAMetric(BaseMetric):
    """Scores answers in validation and testing, with the metrics of `hopmm score`.

    Rank 0 computes the scores, and every rank gets them. Each metric gives its value (`accuracy`),
    its 95% interval (`accuracy_low`, `accuracy_high`) and the same for each tag (`accuracy/TAG`).
    `cut_answers` counts the answers that were cut at `max_new_tokens`, and `NAME_left_out` the
    questions that a metric left out.

    Args:
        metrics: The names of built-in metrics, or of those registered in `QA_METRICS`. Defaults to
            the benchmark's own metrics, or else to those that suit the answers. See `Scorer`.
        unit: What the bootstrap intervals resample: `clip` or `drive`. Defaults to a drive, or else
            a video, or else a clip.
        block: Resamples blocks of this many consecutive clips, for clips that look alike.
        judge: The hub name or folder of Lingo-Judge.
        prefix: A prefix for the scores' names, as in `PREFIX/accuracy`.
        judge_url: The base URL of an OpenAI-compatible API that serves an LLM judge. Without this
            and `judge_model`, there is no LLM judge and nothing is sent anywhere.
        judge_model: The LLM judge's model name at that URL.
        judge_workers: How many requests to the LLM judge run in parallel.
        judge_cache: The folder that stores the LLM judge's marks. Defaults to the user's cache
            folder.

    Examples:
        ```python
        test_evaluator = dict(type='QAMetric', metrics=['accuracy', 'rouge_l'], unit='drive')
        ```
    """

    default_prefix = ''  # mmengine warns of None

    def __init__(
        self,
        metrics: Sequence[str] | None = None,
        unit: str | None = None,
        block: int = 1,
        judge: str = LINGO_JUDGE,
        prefix: str | None = None,
        judge_url: str | None = None,
        judge_model: str | None = None,
        judge_workers: int = WORKERS,
        judge_cache: str | None = None,
    ) -> None:
        super().__init__(prefix=prefix)
        self.names, self.resampling, self.judge = metrics, Resampling(unit, block), judge
        self.llm_judge = optional_judge(judge_url, judge_model, judge_workers, judge_cache)
        self.sources: dict[str, object] = {}
        """The config and files that were scored, for the report's header."""
        self._records: Sequence[Record] = ()
        self._scorer: Scorer
        self._card: Scorecard
        self._probe_cards: dict[str, Scorecard] = {}

    def scorer_for(self, records: Sequence[Record]) -> Scorer:
        """Builds a `Scorer` for these records, with this metric's settings."""
        return Scorer(records, self.names, self.resampling, self.judge, self.llm_judge)

    def prepare(self, records: Sequence[Record]) -> None:
        """Checks that the metrics can run. The loop calls this before it generates any answer.

        Args:
            records: All the questions that will be answered.
        """

        def build_scorer() -> None:
            self._scorer = self.scorer_for(records)
            if self.llm_judge:
                self.llm_judge.check_access()

        self._records = records
        on_main_process(build_scorer)

    def process(self, data_batch: Sequence[Sample], data_samples: Sequence[Prediction]) -> None:
        """Collects this rank's answers.

        Args:
            data_batch: The samples that were answered.
            data_samples: The prediction for each sample.
        """
        for sample, prediction in zip(data_batch, data_samples, strict=True):
            self.results.append(((sample.id, sample.origin), prediction))

    def evaluate(self, size: int) -> dict[str, float]:
        """Gathers the answers from all ranks, and scores them.

        Answers are matched by both id and origin, since mixed tables may share ids.

        Args:
            size: The dataset's length. mmengine passes it, and it is not used.

        Returns:
            The scores by name, on every rank.
        """
        if not self._records:
            raise UserError('QAMetric needs val_cfg and test_cfg of type QAValLoop and QATestLoop')
        answers = dict(pair for share in all_gather_object(self.results) for pair in share)
        self.results.clear()
        if lacking := [r for r in self._records if (r.id, r.origin) not in answers]:
            raise UserError(f'{lacking[0].origin} and {len(lacking) - 1} more rows got no answer')
        predictions = [answers[record.id, record.origin] for record in self._records]
        return on_main_process(self.compute_metrics, predictions)

    def compute_metrics(self, results: Sequence[Prediction]) -> dict[str, float]:
        """Scores the answers, and logs a summary.

        Args:
            results: One prediction for each record that was given to `prepare`, in the same order.

        Returns:
            The scores by name.
        """
        self._card, reasons = self._card_for(results), [each.finish_reason for each in results]
        self._card.cut_answers = count_cut(reasons)
        self._card.notes += notes_on_cuts(reasons)
        print_log(f'\n{summary(self._card)}', 'current')
        scores = self._flatten('{}', self._card.metrics, self._card.left_out())
        for tag, estimates in self._card.by_tag.items():
            left_out = self._card.left_out(self._card.rows_by_tag[tag])
            scores.update(self._flatten('{}', estimates, left_out, f'/{tag}'))
        if self._card.cut_answers is not None:
            scores[self.prefixed('cut_answers')] = self._card.cut_answers
        if drivelm := self._card.details.get('drivelm'):
            scores[self.prefixed('drivelm_left_out')] = drivelm['left_out']
        return scores

    def score_probe(self, name: str, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Scores a probe's answers against the last evaluation. Call it on rank 0 only.

        Args:
            name: The probe's name, such as `blank_frames`.
            predictions: One prediction for each record.

        Returns:
            Scores such as `NAME/accuracy`, and their differences, such as `NAME/accuracy_change`.
        """
        card = self._probe_cards[name] = self._card_for(predictions)
        print_log(f'\n{as_columns(probe_table(self._card, self._probe_cards))}', 'current')
        return {
            **self._flatten(name + '/{}', card.metrics, card.left_out()),
            **self._flatten(name + '/{}_change', card.minus(self._card, strict=False), {}),
        }

    def write_report(self, path: Path, sampling: VideoSampling | None) -> None:
        """Writes the HTML report of the last evaluation. Call it on rank 0 only.

        Args:
            path: The file to write.
            sampling: How the model samples frames from a video.
        """
        write_report(path, self._card, sampling, self._probe_cards, self.sources)

    def first_score(self) -> str:
        """Names the score of the first metric."""
        return self.prefixed(on_main_process(lambda: self._scorer.metrics[0]))

    def prefixed(self, name: str) -> str:
        return f'{self.prefix}/{name}' if self.prefix else name

    def _card_for(self, predictions: Sequence[Prediction]) -> Scorecard:
        return self._scorer([p.answer for p in predictions], [p.probabilities for p in predictions])

    def _flatten(
        self, pattern: str, estimates: Mapping[str, Estimate], left_out: Mapping, suffix: str = ''
    ) -> dict[str, float]:
        return {
            self.prefixed(f'{pattern.format(name)}{end}{suffix}'): number
            for name, estimate in estimates.items()
            for end, number in zip(_ENDINGS, (*estimate, left_out.get(name)), strict=True)
            if number is not None and not isnan(number)
        }


@METRICS.register_module()
class AffinityMetric(BaseMetric):
    """Measures how well an `AffinityDistiller`'s decoder matches its teacher.

    Both scores are means over the frames. `cosine` is the cosine similarity between the decoder's
    and the teacher's token for a patch. `map_correlation` is Pearson's r between their similarity
    maps, which hold a patch's cosine with every other patch.

    Args:
        prefix: A prefix for the scores' names.
    """

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        self.results += [sample['frames'] for sample in data_samples]

    def compute_metrics(self, results: list[list[dict[str, float]]]) -> dict[str, float]:
        frames = [frame for clip in results for frame in clip]
        return {name: fmean(frame[name] for frame in frames) for name in frames[0]}

"""The test loop, which adds predictions, probes, a report and a submission to the scores."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import IterTimerHook

from hopmm.datasets.dataset import qa_datasets_in
from hopmm.engine.answer_file import AnswerFile
from hopmm.engine.answer_loops import AnswerLoop
from hopmm.engine.data_checks import check_columns, check_unseen
from hopmm.engine.fingerprints import FP32_DIGITS, fingerprint_of, has_bf16_weights
from hopmm.engine.probes import Probe, standard_probes
from hopmm.engine.processes import on_main_process
from hopmm.errors import UserError
from hopmm.evaluation.benchmarks import team_for, write_submission
from hopmm.evaluation.predictions import notes_on_cuts
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.models.runtime.building import build_model
from hopmm.registry import LOOPS


@LOOPS.register_module()
class QATestLoop(AnswerLoop):
    """Answers and scores the test set. This is the default type of `test_cfg`.

    The flags of `hopmm test` set these arguments.

    Args:
        runner: The runner, which passes itself.
        dataloader: The config's `test_dataloader`, which the runner passes.
        evaluator: The config's `test_evaluator`, which the runner passes.
        out_file: A file that gets the answers as they are generated. A rerun resumes from it. With
            this file, a table without reference answers is answered but not scored.
        log_prob: Whether to add each answer's log-probability to `out_file`.
        probe: Whether to score again with blank frames, with another clip's frames, and without
            each hint.
        report: An HTML report to write.
        choices: A row that has `choices` is answered with the most likely one. A list gives the
            choices of all other rows, and False ignores the column.
        submission: A file to write for DriveLM's leaderboard, once every row is answered.
        team: A JSON file with the team's details, for the submission.
        allow_leakage: Whether to score rows whose frames, video or drive the checkpoint was
            trained on. A list allows only those drives, and none of the same frames.

    Examples:
        ```python
        test_cfg = dict(out_file='predictions.jsonl', log_prob=True)
        ```
    """

    stage = 'test'

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        evaluator: Any,
        out_file: str | None = None,
        log_prob: bool = False,
        probe: bool = False,
        report: str | None = None,
        choices: bool | Sequence[str] = True,
        submission: str | None = None,
        team: str | None = None,
        allow_leakage: bool | Sequence[str] = False,
    ) -> None:
        super().__init__(runner, dataloader, evaluator, choices)
        check_columns(runner.bare_model, self.dataloader.dataset)
        self.out_file, self.log_prob, self.report = out_file, log_prob, report
        if log_prob and not out_file:
            raise UserError('--log-prob adds to the predictions; name their file with --out')
        self.submission, self.team = submission, team_for(submission, team, out_file)
        if (probe or report) and not self.qa_metrics:
            raise UserError('--probe and --report need a QAMetric in test_evaluator')
        hints = list(getattr(runner.bare_model, 'hints', ()))
        self.probes = standard_probes(self.records, hints) if probe else {}
        unlabelled = [record for record in self.records if not record.references]
        self.scores = not (unlabelled and out_file) or probe or bool(report)
        if not self.scores:
            runner.logger.info(f'No scores: {len(unlabelled)} rows have no answer to compare with')
        elif unlabelled:
            raise UserError(
                f'{unlabelled[0].origin}: "answer" is missing; to answer without scoring, '
                'give --out, and neither --probe nor --report'
            )
        else:
            self.prepare_metrics()
        if self.scores and allow_leakage is not True:
            model, start = runner.bare_model, runner.cfg.get('load_from')
            on_main_process(
                check_unseen, self.dataloader.dataset, model, start, allow_leakage or ()
            )

    def answer_and_score(self) -> dict[str, float]:
        answers = self.answer(Probe(), self._answer_file())
        if self.submission:
            texts = [answers[index].answer for index in range(len(self.records))]
            on_main_process(write_submission, Path(self.submission), self.team, self.records, texts)
        if not self.scores:
            for note in notes_on_cuts([answer.finish_reason for answer in answers.values()]):
                self.runner.logger.warning(note)
            return {}
        metrics = self.score(answers)
        for name, probe in self.probes.items():
            self.runner.logger.info(f'Probe: {name}')
            for hook in self.runner.hooks:
                # Reset the timer, or the ETA would include the earlier passes.
                if isinstance(hook, IterTimerHook):
                    hook.time_sec_test_val = 0
            probed = [prediction for _, prediction in sorted(self.answer(probe).items())]
            metrics.update(on_main_process(self.qa_metrics[0].score_probe, name, probed))
        if self.report:
            sampling = getattr(self.runner.bare_model, 'video', None)
            self.qa_metrics[0].sources = self._sources()
            on_main_process(self.qa_metrics[0].write_report, Path(self.report), sampling)
        return metrics

    def _sources(self) -> dict[str, object]:
        cfg, datasets = self.runner.cfg, qa_datasets_in(self.dataloader.dataset)
        served = cfg.get('endpoint') and '{model} at {url}'.format(**cfg.endpoint)
        sources = {
            'Endpoint': served,
            'Config': cfg.filename,
            'Checkpoint': cfg.get('load_from') or (not served and 'none: the pretrained weights'),
            'Predictions': self.out_file,
            'References': ', '.join(file for dataset in datasets for file in dataset.files),
        }
        return {kind: source for kind, source in sources.items() if source}

    def _answer_file(self) -> AnswerFile | None:
        if not self.out_file:
            return None
        cfg = self.runner.cfg.to_dict()
        pipeline = cfg.get('test_dataloader', {}).get('dataset', {}).get('pipeline')
        settings, model = [cfg.get('model'), pipeline], self.runner.bare_model
        name = fingerprint_of(model, settings)
        file = AnswerFile(
            Path(self.out_file),
            self.records,
            name,
            self.log_prob,
            self.choices,
            getattr(model, 'list_choices', False),
            cfg.get('load_from'),
            getattr(model, 'clip_settings', None),
        )

        @cache
        def is_former_name(name: str) -> bool:
            was_fp32 = len(name) == FP32_DIGITS and has_bf16_weights(model)  # as bf16 runs were
            return name == fingerprint_of(self._in_fp32() if was_fp32 else model, settings, True)

        file.is_former_name = is_former_name
        return file

    def _in_fp32(self) -> Any:
        cfg = self.runner.cfg
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.runner.seed)
            model = build_model(cfg.model, 'cpu', 'fp32', for_checkpoint=True)
        if cfg.get('load_from'):
            Checkpoint.open(cfg.load_from).load_into(model, cfg.model)
        return model

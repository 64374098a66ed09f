"""The loop that generates answers and scores them, and its use for validation."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from mmengine.dist import all_gather_object, is_main_process
from mmengine.runner import BaseLoop

from hopmm.datasets.dataset import qa_datasets_in, records_of, to_sample
from hopmm.datasets.samplers import by_clip_and_length, length_of
from hopmm.engine.answer_file import AnswerFile
from hopmm.engine.batches import PreparingLoader, with_prepared
from hopmm.engine.data_checks import check_columns
from hopmm.engine.metrics import QAMetric
from hopmm.engine.probes import Probe
from hopmm.engine.processes import on_main_process
from hopmm.errors import UserError, naming
from hopmm.evaluation.accuracy import share_of_sentences
from hopmm.evaluation.choices import needs_choices
from hopmm.models.losses import ANSWER_LOSS
from hopmm.models.runtime.sharding import gathered
from hopmm.readers import Problem, Record
from hopmm.readers.choices import as_choices, choices_in
from hopmm.registry import LOOPS
from hopmm.structures import Prediction, Sample

LOSS = 'loss'
_MOST_SENTENCES = 0.1  # of the rows, for accuracy to speak for them all

Answers = dict[int, Prediction]
Histories = dict[int, Sequence[tuple[str, str]]]


class AnswerLoop(BaseLoop):
    """The base of the validation and test loops, which answers each row once.

    A conversation's turns are answered in order, with the model's own answers as the history. The
    ranks exchange their answers after every batch, so they need no shared disk.

    Args:
        runner: The runner.
        dataloader: The dataloader's config. It takes no custom sampler and no `drop_last`.
        evaluator: The evaluator, or its config.
        choices: A row that has `choices` is answered with the most likely one. A list gives the
            choices of all other rows, and False ignores the column.
    """

    stage: str

    def __init__(
        self, runner: Any, dataloader: dict, evaluator: Any, choices: bool | Sequence[str] = True
    ) -> None:
        loader_cfg, where = dict(dataloader), f'{self.stage}_dataloader'
        self.batch_size = loader_cfg.pop('batch_size', 1)
        sampler = (loader_cfg.get('sampler') or {}).get('type', 'DefaultSampler')
        if sampler != 'DefaultSampler' or any(map(loader_cfg.get, ('drop_last', 'batch_sampler'))):
            raise UserError(f'{where}: every row is answered, so it takes no sampler or drop_last')
        loader_cfg['dataset'] = _in_test_mode(loader_cfg.get('dataset'))
        super().__init__(runner, {**loader_cfg, 'sampler': None, 'batch_sampler': []})
        self._preparing = PreparingLoader(runner.bare_model, with_answers=False)
        dataset = self.dataloader.dataset
        self._refuse_bad_rows([row for part in qa_datasets_in(dataset) for row in part.skipped])
        self.records = records_of(dataset)
        self.conversations = _conversations(self.records)
        self.choices = _choices_of(self.records, choices, f'{self.stage}_cfg.choices')
        self.evaluator = runner.build_evaluator(evaluator)
        self.evaluator.dataset_meta = getattr(dataset, 'metainfo', None)
        self.qa_metrics = [m for m in self.evaluator.metrics if isinstance(m, QAMetric)]

    def run(self) -> dict[str, float]:
        """Answers every row, and returns the scores by name."""
        self.runner.call_hook(f'before_{self.stage}')
        self.runner.call_hook(f'before_{self.stage}_epoch')
        self.runner.model.eval()
        with gathered(self.runner.model):
            metrics = self.answer_and_score()
        self.runner.call_hook(f'after_{self.stage}_epoch', metrics=metrics)
        self.runner.call_hook(f'after_{self.stage}')
        return metrics

    def answer_and_score(self) -> dict[str, float]:
        raise NotImplementedError

    def prepare_metrics(self) -> None:
        """Checks that every metric can run, before any answer is generated."""
        for metric in self.qa_metrics:
            metric.prepare(self.records)
            if needs_choices(metric.names) and not any(self.choices):
                raise UserError(
                    f'auroc and ece need choices; add the column, or {self.stage}_cfg.choices'
                )

    def answer(self, probe: Probe, file: AnswerFile | None = None) -> Answers:
        """Returns every row's answer on every rank. Reuses those in `file`, and adds the rest."""
        answers = {} if file is None else on_main_process(file.resume, self.conversations)
        if answers:
            self.runner.logger.info(f'{len(answers)} of {len(self.records)} answers are saved')
        plans = self._plan([turns for turns in self.conversations if turns[0] not in answers])
        own = plans[self.runner.rank]
        self.dataloader.batch_sampler[:] = map(probe.rows_to_load, own)

        batches = self._preparing(self.dataloader)
        steps, histories = range(max(map(len, plans))), Histories()
        for step, rows, loaded in zip_longest(steps, own, batches):
            new = self._answer_batch(step, rows, loaded, histories, probe) if rows else {}
            new = {i: p for share in all_gather_object(new) for i, p in share.items()}
            answers.update(new)
            self.runner.stop_hook.stop_if_asked(self.runner)
            if file is not None and is_main_process():
                file.append(new)
        if file is not None:
            on_main_process(file.finish, answers)
        return answers

    def score(self, answers: Answers) -> dict[str, float]:
        """Scores the answers. Each rank gives the evaluator its samples, without their frames."""
        share = range(self.runner.rank, len(self.records), self.runner.world_size)
        samples = [to_sample(self.records[index]._asdict()) for index in share]
        self.evaluator.process([answers[index] for index in share], samples)
        return self.evaluator.evaluate(len(self.records))

    def _refuse_bad_rows(self, rows: Sequence[Any]) -> None:
        for problem in (row for row in rows if isinstance(row, Problem)):
            key = f'{self.stage}_dataloader.dataset.max_bad_rows'
            raise UserError(f'{problem} ({key}: only training may skip rows)')

    def _plan(self, conversations: list[list[int]]) -> list[list[list[int]]]:
        """Plans each rank's batches: the first turns of some conversations, then their next turns.

        A clip goes to one rank, and into one batch if it fits, so that it is encoded only once.
        """

        def clip_of(turns: list[int]) -> Hashable:
            footage = self.records[turns[0]].footage
            return footage if footage.files else turns[0]

        def length(turns: list[int]) -> tuple[int, int]:
            return length_of(len(self.records[turns[0]].footage.files), self.records[turns[0]])

        loads: list[list[list[int]]] = []
        for clip in by_clip_and_length(conversations, clip_of, length):
            if not loads or len(loads[-1]) + len(clip) > self.batch_size:
                loads.append([])
            loads[-1] += clip
        plans: list[list[list[int]]] = [[] for _ in range(self.runner.world_size)]
        for load in loads:
            plan = min(plans, key=len)
            for start in range(0, len(load), self.batch_size):
                turns = zip_longest(*load[start : start + self.batch_size])
                plan.extend([i for i in rows if i is not None] for rows in turns)
        return plans

    @torch.no_grad()
    def _answer_batch(
        self, step: int, rows: list[int], loaded: list[Sample], histories: Histories, probe: Probe
    ) -> Answers:
        """Answers one batch. Pops its rows' histories, and stores those of their next turns."""
        self._refuse_bad_rows(loaded)
        samples = []
        for index, sample in zip(rows, probe.apply(loaded), strict=True):
            if index in histories:
                sample = replace(sample, history=histories.pop(index))
            if sample.choices != self.choices[index]:
                sample = replace(sample, choices=self.choices[index])
            samples.append(sample)
        call_hook, model = self.runner.call_hook, self.runner.bare_model
        call_hook(f'before_{self.stage}_iter', batch_idx=step, data_batch=samples)
        options = {'without_hints': probe.without_hints} if probe.without_hints else {}
        asked, outputs = [sample for sample in samples if sample.question], []
        if asked:
            inputs = with_prepared(model.data_preprocessor(asked, False), loaded)
            outputs = list(model(**inputs, mode='predict', **options))
        for position, sample in enumerate(samples):
            if not sample.question:  # DriveLM's validation file has an empty question.
                outputs.insert(position, Prediction('', log_prob=0.0, finish_reason='stop'))
        call_hook(f'after_{self.stage}_iter', batch_idx=step, data_batch=samples, outputs=outputs)
        for index, sample, output in zip(rows, samples, outputs, strict=True):
            if index + 1 < len(self.records) and self.records[index + 1].follows:
                histories[index + 1] = [*sample.history, (sample.question, output.answer)]
        return dict(zip(rows, outputs, strict=True))


@LOOPS.register_module()
class QAValLoop(AnswerLoop):
    """Answers and scores the validation set. This is the default type of `val_cfg`.

    Args:
        runner: The runner, which passes itself.
        dataloader: The config's `val_dataloader`, which the runner passes.
        evaluator: The config's `val_evaluator`, which the runner passes.
        choices: A row that has `choices` is answered with the most likely one. A list gives the
            choices of all other rows, and False ignores the column.

    Examples:
        ```python
        val_cfg = dict(choices=['Yes.', 'No.'])
        ```
    """

    stage = 'val'

    def __init__(
        self, runner: Any, dataloader: dict, evaluator: Any, choices: bool | Sequence[str] = True
    ) -> None:
        super().__init__(runner, dataloader, evaluator, choices)
        check_columns(runner.bare_model, self.dataloader.dataset, is_holdout=True)
        self.with_loss = False
        """Whether the scores include `loss`, which takes a second pass through the LLM."""
        self._losses: list[tuple[float, int]] = []
        if self.records:
            self.prepare_metrics()

    def run(self) -> dict[str, float]:
        return super().run() if self.records else {}  # a short table has none to spare

    def main_score(self) -> str:
        """Names the score that says best how good a checkpoint is."""
        for metric in self.qa_metrics[:1]:
            if metric.names or metric.llm_judge:
                return metric.first_score()
            if share_of_sentences(self.records) <= _MOST_SENTENCES:
                return metric.prefixed('accuracy')
        return LOSS

    def answer_and_score(self) -> dict[str, float]:
        self._losses = []
        scores = self.score(self.answer(Probe()))
        if self.with_loss:
            pairs = [pair for share in all_gather_object(self._losses) for pair in share]
            scores[LOSS] = sum(loss * n for loss, n in pairs) / sum(n for _, n in pairs)
        return scores

    @torch.no_grad()
    def _answer_batch(
        self, step: int, rows: list[int], loaded: list[Sample], *more: Any
    ) -> Answers:
        answers = super()._answer_batch(step, rows, loaded, *more)
        if self.with_loss:
            model = self.runner.bare_model
            losses = model(**model.data_preprocessor(list(loaded), False), mode='loss')
            loss = losses.get(ANSWER_LOSS, losses.get(LOSS))
            self._losses.append((float(loss), model.count_answer_tokens(list(loaded))))
        return answers


def _in_test_mode(cfg: Any) -> Any:
    """Sets `test_mode` in a dataset's config, so that rows without an answer are not bad rows."""
    if isinstance(cfg, list | tuple):
        return list(map(_in_test_mode, cfg))
    if not isinstance(cfg, dict):
        return cfg
    inner = {key: _in_test_mode(cfg[key]) for key in ('dataset', 'datasets') if key in cfg}
    return {**cfg, **inner, **({'test_mode': True} if cfg.get('max_bad_rows') else {})}


def _choices_of(
    records: Sequence[Record], setting: bool | Sequence[str], key: str
) -> list[Sequence[str]]:
    if not setting:
        return [()] * len(records)
    with naming(key):
        default = () if setting is True else as_choices(setting)
    found: list[Sequence[str]] = []
    for record in records:
        with naming(record.origin):
            found.append(choices_in(record.fields) or default)
    return found


def _conversations(records: Sequence[Record]) -> list[list[int]]:
    conversations: list[list[int]] = []
    for index, record in enumerate(records):
        if record.follows is None:
            conversations.append([index])
        elif index and records[index - 1].id == record.follows:
            conversations[-1].append(index)
        else:
            raise UserError(f'{record.origin}: `indices` leave out the turn before this one')
    return conversations

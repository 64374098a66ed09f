"""One run of `hopmm label`. Rank 0 plans and writes the output, and all ranks answer."""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch
from mmengine.dist import all_gather_object, get_dist_info, is_distributed, is_main_process
from tqdm import tqdm

from hopmm.engine.fingerprints import fingerprint_of
from hopmm.engine.processes import on_main_process
from hopmm.errors import Interrupted, ServerError, UserError, some_of
from hopmm.labelling.batches import Batch, Window, load_batches
from hopmm.labelling.identity import enter_recordings
from hopmm.labelling.inputs import Inputs
from hopmm.labelling.journal import Journal, OutputRow, WindowAnswer, open_journal
from hopmm.labelling.output import adopt_settings, as_table, refuse_if_edited, write_output
from hopmm.labelling.plan import Task, Windows, count_answers, divide, plan_tasks, size_of
from hopmm.models.runtime.building import attach_cache
from hopmm.readers import Problem
from hopmm.readers.labels import MODEL_LABELLED
from hopmm.readers.rows.writing import check_row_count
from hopmm.structures import Features
from hopmm.utils.files import locked_output

_EXCHANGE_SECONDS = 5.0  # each exchange waits for the slowest process's batch
_TABLE, _OFF_CHOICES = 'digest of the input table', 'off choices'


class _BatchResult(NamedTuple):
    answers: list[WindowAnswer]
    problems: list[Problem]
    windows: int
    """The number of windows that are finished, whether answered or skipped."""


class WindowCache:
    """A `FeatureCache` that keeps a frame's features until its last window, and no longer."""

    def __init__(self) -> None:
        self._entries: dict[Any, Features] = {}
        self._waiting: dict[str, set[Hashable]] = {}

    def get(self, key: Hashable) -> Features | None:
        return self._entries.get(key)

    def put(self, key: Hashable, features: Features) -> None:
        self._entries[key] = features

    def clear(self) -> None:
        self._entries.clear()

    def end_batch(self, batch: Batch) -> None:
        """Evicts features that no task still needs. Each worker has its own task."""
        latest = {**self._waiting, batch.task: batch.waiting}
        self._waiting = {task: frames for task, frames in latest.items() if frames}
        waiting = set[Hashable]().union(*self._waiting.values())
        self._entries = {k: v for k, v in self._entries.items() if not waiting.isdisjoint(k)}


class _Labeller:
    """Answers batches. It takes over the model's feature cache."""

    def __init__(self, model: Any, batch_size: int, max_new_tokens: int) -> None:
        self.model, self.batch_size, self.max_new_tokens = model, batch_size, max_new_tokens
        self._cache = WindowCache()
        self._given_up: set[str] = set()
        attach_cache(model.requires_grad_(False), self._cache)  # only frozen features are kept

    def __call__(self, batch: Batch) -> _BatchResult:
        """Answers a batch. If the model refuses a recording, its remaining windows are skipped."""
        problems = list(batch.problems)
        answers = self._answer_or_give_up(batch.windows, batch, problems)
        self._cache.end_batch(batch)
        return _BatchResult(answers, problems, len(batch.windows) + batch.passed_over)

    def _answer_or_give_up(
        self, windows: Sequence[Window], batch: Batch, problems: list[Problem]
    ) -> list[WindowAnswer]:
        windows = [window for window in windows if window.origin not in self._given_up]
        try:
            return list(self._answer(windows, batch))
        except ServerError:  # it is no fault of these recordings
            raise
        except UserError as error:
            if len(windows) > 1:
                return [a for w in windows for a in self._answer_or_give_up([w], batch, problems)]
            origin = windows[0].origin
            self._given_up.add(origin)
            problems.append(Problem(origin, str(error).removeprefix(f'{origin}: ')))
            return []

    @torch.no_grad()
    def _answer(self, windows: Sequence[Window], batch: Batch) -> Iterator[WindowAnswer]:
        asked = [(w, *pair) for w in windows for pair in zip(w.queries, w.samples, strict=True)]
        for start in range(0, len(asked), self.batch_size):
            part = asked[start : start + self.batch_size]
            samples = [sample for *_, sample in part]
            inputs = batch.prepared.select(samples) if batch.prepared else samples
            predictions = self.model(inputs, mode='predict', max_new_tokens=self.max_new_tokens)
            for (window, query, _), prediction in zip(part, predictions, strict=True):
                if not isfinite(prediction.log_prob or 0):
                    raise UserError("the model's logits are not finite; its weights may be damaged")
                footage = window.footage
                yield WindowAnswer(query, window.number, footage.start, footage.end, prediction)


class Summary(NamedTuple):
    out: Path
    rows: int
    new_rows: int
    cut_answers: int
    """The rows whose free answer was cut at `max_new_tokens`."""
    problems: list[Problem]
    """The files or table rows that were skipped, wholly or in part."""
    off_choices: int = 0
    """The rows whose answer, from an endpoint, is none of their choices."""

    def __str__(self) -> str:
        lines = [f'{self.out}: {self.rows} rows, {self.new_rows} of them new']
        if self.cut_answers:
            lines.append(f'{self.cut_answers} answers were cut short; raise --max-new-tokens')
        if self.off_choices:
            lines.append(f'{self.off_choices} answers are none of their choices; correct them')
        if self.problems:
            names = some_of((problem.origin for problem in self.problems), 10)
            lines.append(f'{len(self.problems)} bad, and passed over: {names}')
        return '\n'.join(lines)


@dataclass(frozen=True)
class Settings:
    """See `hopmm.apis.label.label`."""

    out: Path
    cutting: Windows
    batch_size: int
    workers: int


class Author(NamedTuple):
    """The model that answers, as the output and the journal name it."""

    name: str
    checkpoint: str
    settings: Mapping


class Job:
    """A labelling run, as `open_job` creates it. Only rank 0 has the journal."""

    _journal: Journal

    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        self.inputs, self.settings = inputs, settings
        self._problems: dict[str, Problem] = {}
        self._new_rows = 0

    def run(self, model: Any, author: Author, max_new_tokens: int) -> Summary:
        """Answers the rest and writes the output."""
        settings, (rank, processes) = self.settings, get_dist_info()
        fingerprint = on_main_process(fingerprint_of, model, author.settings)
        tasks = on_main_process(self._plan, model, author, fingerprint, max_new_tokens)
        labeller = _Labeller(model, settings.batch_size, max_new_tokens)
        own = divide(tasks, processes)[rank]
        batches = load_batches(own, settings.cutting, model, settings.batch_size, settings.workers)
        try:
            with _progress_bar(size_of(tasks)) as bar:
                for results in _from_all_processes(map(labeller, batches)):
                    on_main_process(self._save, results)
                    bar.update(sum(result.windows for result in results))
        except KeyboardInterrupt:
            raise Interrupted('stopped; the same command goes on where this was') from None
        return on_main_process(self._write, f'{MODEL_LABELLED} by {author.name} ({fingerprint})')

    def _open(self, held: ExitStack) -> None:
        out = self.settings.out
        held.enter_context(locked_output(out))
        self._journal = held.enter_context(open_journal(out))
        refuse_if_edited(out, self._journal)

    def _plan(
        self, model: Any, author: Author, fingerprint: str, max_new_tokens: int
    ) -> list[Task]:
        inputs, journal, settings = self.inputs, self._journal, self.settings
        out, cutting = settings.out, settings.cutting
        fixed = {'model': fingerprint, 'window': cutting.length, 'stride': cutting.stride}
        fixed['input'] = inputs.table or 'files'

        def is_alias(name: str, earlier: Any) -> bool:
            if name == 'model':
                return earlier == fingerprint_of(model, author.settings, by_path=True)
            is_same_table = inputs.table_digest and inputs.table_digest == journal.note(_TABLE)
            return name == 'input' and bool(is_same_table)

        adopt_settings(out, journal, fixed, author.checkpoint, is_alias)
        journal.set_note(_TABLE, inputs.table_digest)
        entered = enter_recordings(inputs, journal, model)
        tasks, problems = plan_tasks(
            entered, journal, cutting, model, max_new_tokens, settings.workers
        )
        check_row_count(self.settings.out, sum(journal.rows_by_recording()) + count_answers(tasks))
        journal.commit()
        for note in inputs.notes:
            print(note, file=sys.stderr)
        self._name([*inputs.problems, *problems])
        return tasks

    def _save(self, results: Sequence[_BatchResult]) -> None:
        for result in results:
            self._journal.add(result.answers)
            self._new_rows += len(result.answers)
            self._name(result.problems)
        self._journal.commit()

    def _name(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self._problems.setdefault(problem.origin, problem)
            text = problem.cause if problem.origin in problem.cause else problem
            tqdm.write(f'passed over: {text}', file=sys.stderr)

    def _write(self, labelled_by: str) -> Summary:
        out = self.settings.out
        write_output(out, as_table(self._journal, labelled_by), self._journal)
        endings = Counter(map(_ending_of, self._journal.rows()))
        problems = list(self._problems.values())
        return Summary(
            out, endings.total(), self._new_rows, endings['length'], problems, endings[_OFF_CHOICES]
        )


@contextmanager
def open_job(inputs: Inputs, settings: Settings) -> Iterator[Job]:
    """Locks and checks the output file, so that a conflict shows before the model is loaded."""
    job = Job(inputs, settings)
    with ExitStack() as held:
        on_main_process(job._open, held)
        yield job


def _ending_of(row: OutputRow) -> str | None:
    is_off = row.question.choices and row.prediction.answer not in row.question.choices
    return _OFF_CHOICES if is_off else row.prediction.finish_reason


def _from_all_processes(results: Iterable[_BatchResult]) -> Iterator[list[_BatchResult]]:
    """Gathers all ranks' new results every few seconds, so that they need no shared disk."""
    results = iter(results)
    while True:
        own, deadline = [], monotonic() + _EXCHANGE_SECONDS * is_distributed()
        for result in results:
            own.append(result)
            if monotonic() >= deadline:
                break
        if not (new := [result for share in all_gather_object(own) for result in share]):
            return
        yield new


def _progress_bar(windows: int) -> tqdm:
    pause = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    is_shown = windows and is_main_process()
    options: dict[str, Any] = dict(mininterval=pause, smoothing=0.02, disable=not is_shown)
    return tqdm(desc='Labelling', total=windows, unit='window', **options)

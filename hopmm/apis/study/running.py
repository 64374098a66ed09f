"""Trains and tests a study's variants and seeds, and writes its tables and plots."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config

from hopmm.apis.commands import Job, is_in_use, share_out, visible_gpus, work_through
from hopmm.apis.stages import earlier_stages, has_finished, plan_stages
from hopmm.apis.study.plan import Plan, read_plan
from hopmm.apis.study.report import write_results
from hopmm.apis.study.results import collect, prepare_scorer
from hopmm.apis.study.runs import Run, plan_runs, with_inputs
from hopmm.datasets.building import build_dataset
from hopmm.engine.data_checks import hash_data, leak_in
from hopmm.errors import UserError, require_positive_int
from hopmm.evaluation import Scorer
from hopmm.utils.files import locked_folder

_STOPPED = 'the study was stopped; the same command goes on with it'


class StudyReport(NamedTuple):
    markdown: str
    """The tables of scores and paired differences."""
    failed: list[str]
    """The runs that were started and did not finish."""


def run_study(
    study: str | os.PathLike,
    work_dir: str | os.PathLike | None = None,
    only: Sequence[str] | None = None,
    jobs: int | None = None,
    processes: int | None = None,
    tiny: bool = False,
) -> StudyReport:
    """Trains and tests each variant of a study with each seed, as `hopmm study` does.

    Finished runs are skipped, and unfinished ones are resumed.

    Args:
        study: A study file, or the name of one in `configs/_studies_/`.
        work_dir: The folder for the runs, tables and plots. Defaults to `work_dirs/STUDY`.
        only: The names of the variants to run. Defaults to all, and an empty list runs nothing. The
            tables always list every variant.
        jobs: How many runs to train in parallel. Defaults to as many as the GPUs allow.
        processes: The world size of each run. Defaults to the study's `processes`.
        tiny: Whether to shrink each model to a few random layers.

    Returns:
        The tables as Markdown, and the names of the runs that failed.

    Examples:
        ```python
        from hopmm.apis.study import run_study

        print(run_study('my_study.py', jobs=2).markdown)
        ```
    """
    for name, number in {'jobs': jobs, 'processes': processes}.items():
        require_positive_int(name, 1 if number is None else number)
    plan = read_plan(Path(study))
    names = [variant.name for variant in plan.variants]
    if unknown := [name for name in only or () if name not in names]:
        raise UserError(f'{plan.file} has no variant {unknown[0]!r}; it has {"; ".join(names)}')
    folder = Path(work_dir or Path('work_dirs', plan.file.stem + '_tiny' * tiny))
    runs = [run for variant in plan.variants for run in plan_runs(variant, folder, tiny)]
    runs = list(with_inputs(runs))
    for run in runs:
        run.check_unchanged()
    scorer = prepare_scorer(plan, runs)

    wanted = [r for r in runs if r.variant.name in (names if only is None else only)]
    starts = {(r.variant.after.name, r.seed) for r in wanted if r.variant.after}
    wanted += [r for r in runs if (r.variant.name, r.seed) in starts and r not in wanted]
    # Every variant's first seed comes first, so that an unfinished study has a whole table.
    left = [run for run in wanted if not run.has_finished]
    left.sort(key=lambda run: run.variant.seeds.index(run.seed))
    if left:
        _check_no_leak(left)
        if scorer.llm_judge:
            scorer.llm_judge.check_access()
        with locked_folder(folder):
            _run_all(plan, left, folder, jobs, processes or plan.processes)
    failed = [str(run) for run in left if not run.has_finished]
    return StudyReport(_report(plan, runs, scorer, folder), failed)


def _check_no_leak(runs: Sequence[Run]) -> None:
    """Refuses before training what `hopmm test` would refuse after it."""
    for run in {repr(run.cfg.train_dataloader.dataset): run for run in runs}.values():
        if (allowed := run.cfg.test_cfg.get('allow_leakage')) is not True:
            training, test = (build_dataset(run.cfg, stage) for stage in ('train', 'test'))
            if leak := leak_in(test, hash_data(training), allowed or ()):
                raise UserError(
                    f'{run.variant.name}: {leak}; test on other drives, or set '
                    'test_cfg=dict(allow_leakage=True)'
                )


def _run_all(
    plan: Plan, runs: Sequence[Run], folder: Path, jobs: int | None, processes: int
) -> None:
    if log := next(filter(is_in_use, [*folder.glob('*.log'), *folder.glob('*/*.log')]), None):
        raise UserError(f'a run of a killed study still writes {log}; wait for it, or stop it')
    gpus = visible_gpus()
    workers = share_out(gpus, processes, jobs)
    for run in runs:
        run.begin()
    work_through(
        [_train_stages([run.cfg for run in runs if not run.tiny], folder)], workers, _STOPPED
    )
    everything = share_out(gpus, len(gpus) or len(workers) * processes, jobs=1)
    work_through([_fill_cache(runs)], everything, _STOPPED)
    starts = {variant.after.name for variant in plan.variants if variant.after}
    for is_continued in (False, True):
        ready = [r for r in runs if bool(r.variant.after) == is_continued and _can_start(r)]
        keeps = (plan.keep_checkpoints or run.variant.name in starts for run in ready)
        work_through(list(map(_train_and_test, ready, keeps)), workers, _STOPPED)


def _can_start(run: Run) -> bool:
    """Whether the run that it continues, if any, has finished and has kept its checkpoint."""
    if run.variant.after and not has_finished(start := Path(run.cfg.load_from)):
        print(
            f'{run}: {start} has no final checkpoint; if that run has finished, delete its folder'
        )
        return False
    return True


def _train_stages(cfgs: Sequence[Config], folder: Path) -> Job:
    """Trains the earlier stages. A failure is only reported, since some runs may not need it."""
    names = dict.fromkeys(name for cfg in cfgs for _, name in earlier_stages(cfg))
    needed = (name for name in names if not has_finished(Path('work_dirs', name)))
    for work_dir, command in chain.from_iterable(map(plan_stages, needed)):
        if not has_finished(work_dir):
            log = folder / f'{work_dir.name}.log'
            print(f'{work_dir.name}: training; the log is {log}')
            if (yield command, log):
                print(f'{work_dir.name}: failed. {_last_line(log)}')


def _fill_cache(runs: Sequence[Run]) -> Job:
    """Runs `hopmm cache` for each run that has a new frozen part or new data, unless it is tiny."""
    stored: set[str] = set()
    for run in runs:
        cfg = run.cfg
        # A run that goes on from another has no checkpoint to load yet.
        if run.tiny or run.variant.after or not cfg.feature_cache.folder:
            continue
        data = [cfg.train_dataloader.dataset, cfg.test_dataloader.dataset]
        parts = [None, *(cfg.model.get('hints') or {}).values()]
        encoder = [cfg.model.get(key) for key in ('encoder', 'base', 'processor')]
        needed = {repr([encoder, part, cfg.get('precision'), data]) for part in parts}
        if not needed <= stored:
            print(f'{run}: storing its frozen features')
            if (yield ['cache', str(run.config), '--data', 'train', 'test'], run.log):
                print(f'{run}: they are not stored, so it will compute them. {_last_line(run.log)}')
            stored |= needed


def _train_and_test(run: Run, keep_checkpoints: bool) -> Job:
    steps: dict[str, list] = {
        'training': ['train', run.config, '--resume', '--no-validate'],
        'testing': ['test', run.config, run.folder, '--log-prob', '--out', run.predictions],
    }
    for step, arguments in steps.items():
        print(f'{run}: {step}; the log is {run.log}')
        if status := (yield [*arguments, *['--tiny'] * run.tiny], run.log):
            print(f'{run}: failed with status {status}. {_last_line(run.log)}')
            run.fail()
            return
    run.finish(keep_checkpoints)
    print(f'{run}: finished')


def _report(plan: Plan, runs: Sequence[Run], scorer: Scorer, folder: Path) -> str:
    results, remarks = collect(plan, runs, scorer)
    notes = [f'{run} failed; see {run.log}' for run in runs if run.has_failed]
    if not results:
        return '\n'.join(['No run has finished.', *notes])
    finished = (run for run in runs if run.has_finished)
    if stages := sorted({name for run in finished for _, name in earlier_stages(run.cfg)}):
        remarks.append(f"Trained once, whatever the study's data and seeds: {', '.join(stages)}")
    markdown = write_results(folder, results, plan.reference, remarks + notes)
    print(f'The tables and plots are in {folder}')
    return markdown.rstrip()


def _last_line(log: Path) -> str:
    return log.read_text(encoding='utf-8', errors='replace').rstrip().rpartition('\n')[2]

"""Training and testing from a config."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from pathlib import Path

from mmengine.config import Config

from hopmm.apis.head_training import head_to_train
from hopmm.apis.model_loading import require_one_server
from hopmm.config.loading import as_written, overridden_keys
from hopmm.config.migrations import keep_defaults_of_format, stored_qwen3_vl_parts
from hopmm.engine import HoPRunner
from hopmm.engine.processes import held_by_main_process, launched
from hopmm.engine.runner import refuse_earlier_run
from hopmm.errors import UserError
from hopmm.evaluation.benchmarks import team_for
from hopmm.models.checkpoints.as_trained import model_as_trained, starting_model
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint
from hopmm.models.checkpoints.peft_folder import is_peft_folder
from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.endpoint import Endpoint
from hopmm.utils.files import (
    check_output,
    locked_folder,
    locked_output,
    make_folder,
    reporting_a_full_disk,
)

# mmengine requires all the keys of a group, or none of them.
_TRAINING = ('train_dataloader', 'train_cfg', 'optim_wrapper')
_VALIDATION = ('val_dataloader', 'val_cfg', 'val_evaluator')
_TESTING = ('test_dataloader', 'test_cfg', 'test_evaluator')
# Dataset arguments that can drop or rename ids, each with the value that leaves the ids alone.
_KEEPING_THE_IDS = dict(
    indices=None, share=1, without_share=0, drives=None, without_drives=None, name_tables=False
)


def train(cfg: Config) -> Path:
    """Trains a model, as `hopmm train` does.

    Under torchrun, every process calls this.

    Args:
        cfg: The config. Logs and checkpoints go to its `work_dir`, which defaults to
            `work_dirs/CONFIG`. If that folder holds an earlier run, set `resume=True` to continue
            it.

    Returns:
        The folder of the last checkpoint, or the work folder if no checkpoint was saved.

    Examples:
        ```python
        from hopmm.apis.runs import train
        from hopmm.config.loading import load_config

        cfg = load_config('hop_smolvlm-256m_camvid', {'train_cfg.max_iters': 100})
        checkpoint = train(cfg)
        ```
    """
    cfg = _prepare(cfg, needs=_TRAINING)
    pointer = Path(cfg.work_dir, LAST_CHECKPOINT)
    with _job(cfg, locked_folder(Path(cfg.work_dir))):
        if pointer.exists() and not _resumes_in_place(cfg):
            refuse_earlier_run(cfg.work_dir)
        if cfg.get('resume') and (cfg.get('load_from') or pointer.exists()):
            stored = Checkpoint.open(cfg.get('load_from') or cfg.work_dir).meta.get('config', {})
            keep_defaults_of_format(stored.get('defaults_of_format'), cfg)
        head = head_to_train(cfg)
        (head.train_first(cfg) if head else HoPRunner.from_cfg(cfg)).train()
    return Path(pointer.read_text(encoding='utf-8')) if pointer.is_file() else Path(cfg.work_dir)


def test(
    cfg: Config,
    checkpoint: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    log_prob: bool = False,
    probe: bool = False,
    report: str | os.PathLike | None = None,
    submission: str | os.PathLike | None = None,
    team: str | os.PathLike | None = None,
    engine_url: str | None = None,
    engine_timeout: float | None = None,
    pretrained: bool = False,
    allow_leakage: bool = False,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    endpoint_workers: int | None = None,
) -> dict[str, float]:
    """Answers and scores a config's test set, as `hopmm test` does.

    Under torchrun, every process calls this.

    Args:
        cfg: The config.
        checkpoint: A checkpoint or an export, or a work folder for its best checkpoint or else its
            last. The model keeps the settings that it was trained with, except for those changed
            in `cfg` since it was read.
        out: A .jsonl or .json file for the predictions. A rerun resumes from it.
        log_prob: Whether to add each answer's log-probability to `out`.
        probe: Whether to score again with blank frames, with another clip's frames, and without
            each hint.
        report: An HTML report to write.
        submission: A file to write for DriveLM's leaderboard.
        team: A JSON file with the team's details, for the submission.
        engine_url: The address of a vLLM server that runs the export's LLM.
        engine_timeout: How many seconds to wait for each token from that server. Defaults to 60.
        pretrained: Whether to test the weights that training starts from, without a checkpoint.
        allow_leakage: Whether to score rows whose frames, video or drive the model was trained on.
        endpoint: The base URL of an OpenAI-compatible API that answers in place of a local model.
        endpoint_model: The model's name at that API, if it lists several.
        endpoint_workers: The number of concurrent requests to it. Defaults to 16.

    Returns:
        The scores by name, such as `accuracy`; see `QAMetric`. The dict is empty if `out` is given
            and some rows have no reference answer.

    Examples:
        ```python
        from hopmm.apis.runs import test
        from hopmm.config.loading import load_config

        cfg = load_config('hop_smolvlm-256m_camvid')
        scores = test(cfg, 'work_dirs/hop_smolvlm-256m_camvid', out='predictions.jsonl')
        print(scores['accuracy'])
        ```
    """
    cfg = deepcopy(cfg)
    if EngineClient.at(engine_url, engine_timeout):  # checked before the config is logged
        cfg.engine_url, cfg.engine_timeout = engine_url, engine_timeout
    if served := Endpoint.at(endpoint, endpoint_model, endpoint_workers):
        _use_endpoint(cfg, served, has_source=bool(checkpoint or pretrained))
    cfg.load_from = checkpoint_to_test(
        cfg, checkpoint, pretrained or bool(served and not checkpoint)
    )
    if cfg.load_from and not is_peft_folder(cfg.load_from):
        cfg.model = model_as_trained(Checkpoint.open(cfg.load_from), cfg)
    cfg.resume, cfg.train_cfg = False, None
    cfg = _prepare(cfg, needs=_TESTING)
    if out is not None and Path(out).suffix.lower() in ('.csv', '.tsv', '.xlsx', '.parquet'):
        raise UserError(f'{out}: predictions are written as JSON; end the name in .jsonl or .json')
    flags = out, report, probe, log_prob, submission, allow_leakage
    if cfg.test_cfg.get('type') == 'TestLoop' and any(flags):
        raise UserError(f'{cfg.filename} answers no questions; test it without those flags')
    tables = cfg.test_dataloader.dataset.get('ann_file') or []
    taken = list(tables) if isinstance(tables, list | tuple) else [tables]
    if submission or cfg.test_cfg.get('submission'):
        _require_one_whole_table(cfg.test_dataloader.dataset, len(taken))
    if team is not None:
        cfg.test_cfg.team = os.fspath(team)
        taken.append(team)
    for key, path in (('out_file', out), ('report', report), ('submission', submission)):
        if path is not None:
            check_output(Path(path), inputs=taken)
            make_folder(Path(path).parent)
            cfg.test_cfg[key] = os.fspath(path)
            taken.append(path)
    switches = {'log_prob': log_prob, 'probe': probe, 'allow_leakage': allow_leakage}
    cfg.test_cfg.update({key: True for key, is_on in switches.items() if is_on})
    # Check the submission's options before the model loads.
    team_for(*map(cfg.test_cfg.get, ('submission', 'team', 'out_file')))
    outputs = filter(None, map(cfg.test_cfg.get, ('out_file', 'report', 'submission')))
    with _job(cfg, *(locked_output(Path(path)) for path in outputs)):
        return HoPRunner.from_cfg(cfg).test()


@contextmanager
def running_without_loops(cfg: Config) -> Iterator[HoPRunner]:
    """Yields a runner that has a model and a process group, but no loops."""
    cfg = deepcopy(cfg)
    cfg.merge_from_dict(dict.fromkeys(('train_cfg', 'val_cfg', 'test_cfg')) | {'resume': False})
    cfg = _prepare(cfg, needs=())
    with _job(cfg):
        runner = HoPRunner.from_cfg(cfg)
        if runner.cfg.get('load_from') and not is_peft_folder(cfg.load_from):
            runner.load_checkpoint(cfg.load_from, allow_new_hints=True)
        yield runner


def work_dir_of(cfg: Config) -> str:
    return cfg.get('work_dir') or str(Path('work_dirs', Path(cfg.filename or 'run').stem))


def checkpoint_to_test(
    cfg: Config, checkpoint: str | os.PathLike | None, pretrained: bool
) -> str | None:
    """Returns the folder of the weights that `test` loads, or None for the pretrained ones."""
    if checkpoint and pretrained:
        raise UserError('give either a checkpoint or --pretrained')
    start = os.fspath(checkpoint) if checkpoint else cfg.get('load_from')
    # In the file of a config that trains, `load_from` is only where training starts.
    is_named = checkpoint or 'load_from' in overridden_keys(cfg) or cfg.get('train_cfg') is None
    if not pretrained and not (start and (is_named or start != as_written(cfg).get('load_from'))):
        raise UserError(
            f'name the checkpoint to test, such as {work_dir_of(cfg)}, or pass --pretrained for '
            'the weights before training'
        )
    is_stored = start and not is_peft_folder(start)
    return str(Checkpoint.open(start, best=True).folder) if is_stored else start


def _use_endpoint(cfg: Config, endpoint: Endpoint, has_source: bool) -> None:
    """Without a checkpoint, the config's model writes the prompts only if it has hints in words."""
    require_one_server(endpoint, cfg.get('engine_url'))
    cfg.endpoint = dict(url=endpoint.api.url, model=endpoint.name, workers=endpoint.workers)
    cfg.merge_from_dict({'test_dataloader.batch_size': endpoint.batch_size})
    has_words = any((cfg.model.get('hints') or {}).values()) and not cfg.model.get('fusion')
    if not has_source:
        cfg.load_from = None
    if not (has_source or has_words):
        cfg.model = {key: cfg.model.get(key) for key in ('video', 'max_new_tokens')}


def _require_one_whole_table(dataset: Mapping, tables: int) -> None:
    """Refuses a filtered or mixed dataset, since DriveLM's server needs every id unchanged."""
    changes = [key for key, value in _KEEPING_THE_IDS.items() if dataset.get(key, value) != value]
    if changes or tables != 1:
        raise UserError(
            f'test_dataloader.dataset.{next(iter(changes), "ann_file")}: a submission must have '
            'every id of one file'
        )


def _resumes_in_place(cfg: Config) -> bool:
    if not cfg.get('resume'):
        return False
    start = Checkpoint.open(cfg.get('load_from') or cfg.work_dir)
    return start.folder.resolve().parent == Path(cfg.work_dir).resolve()


def _prepare(cfg: Config, needs: tuple[str, ...]) -> Config:
    cfg = deepcopy(cfg)
    for key in needs:
        if cfg.get(key) is None:
            raise UserError(f'{cfg.filename}: the config has no `{key}`')
    for group in (_TRAINING, _VALIDATION, _TESTING):
        if any(cfg.get(key) is None for key in group):
            cfg.merge_from_dict(dict.fromkeys(group))
    if cfg.optim_wrapper is None:
        cfg.param_scheduler = None
    if cfg.get('load_from') and not is_peft_folder(cfg.load_from):
        cfg.load_from = str(Checkpoint.open(cfg.load_from, best=not cfg.get('resume')).folder)
    cfg.work_dir = work_dir_of(cfg)
    cfg.model.update(stored_qwen3_vl_parts(cfg.model, starting_model(cfg)))
    make_folder(Path(cfg.work_dir))
    cfg.launcher = 'pytorch' if 'LOCAL_RANK' in os.environ else 'none'
    return cfg


@contextmanager
def _job(cfg: Config, *locks: AbstractContextManager[None]) -> Iterator[None]:
    """Joins the process group, if there is one, and locks the job's outputs."""
    with (
        reporting_a_full_disk(cfg.work_dir),
        launched(**cfg.get('env_cfg', {}).get('dist_cfg', {})),
        held_by_main_process(*locks),
    ):
        yield

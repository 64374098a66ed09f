"""The commands that run a config: `train`, `test`, `cache` and `study`."""

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from hopmm.cli import options
from hopmm.cli.running import Outcome, is_rank_0, once
from hopmm.errors import UserError, require_positive_int
from hopmm.utils.processes import exiting_at_second_ctrl_c


def define_train(parser: ArgumentParser) -> None:
    """Train a model, and print the path of its last checkpoint."""
    options.add_run_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='PATH',
        help='resume from this checkpoint, or from the last one in the work folder',
    )
    parser.add_argument(
        '--amp',
        action='store_true',
        help='train in bf16 where the hardware has it, as the shipped configs do anyway',
    )
    parser.add_argument('--no-validate', action='store_true', help='skip validation')
    parser.add_argument(
        '--dry-run',
        action='store_true',
        help='check the config, the data and the weights without training, and print the number '
        'of steps and the estimated memory',
    )
    parser.add_argument('--processes', type=int, help='the world size that --dry-run plans for')
    parser.set_defaults(run=_train)


def _train(args: Namespace) -> str:
    from hopmm.apis.runs import train
    from hopmm.models.checkpoints.folder import LAST_CHECKPOINT

    cfg = options.read_config(args)
    if args.amp and cfg.get('precision') == 'fp32':
        cfg.precision = 'auto'
    if args.resume not in (None, 'auto'):
        cfg.resume, cfg.load_from = True, args.resume
    elif args.resume and Path(cfg.work_dir, LAST_CHECKPOINT).is_file():
        cfg.resume, cfg.load_from = True, None  # with none yet, the run starts as configured
    if args.no_validate:
        cfg.val_cfg = None
    if args.dry_run:
        from hopmm.apis.dry_run import dry_run

        processes = (
            int(os.environ.get('WORLD_SIZE', 1)) if args.processes is None else args.processes
        )
        require_positive_int('--processes', processes)
        return dry_run(cfg, processes) if is_rank_0() else ''
    if args.processes is not None:
        raise UserError('--processes is for --dry-run; to start several, use tools/dist_train.sh')
    with exiting_at_second_ctrl_c():
        return once(str(train(cfg)))


def define_test(parser: ArgumentParser) -> None:
    """Answer a config's test set, and print the scores as JSON."""
    options.add_run_arguments(parser)
    parser.add_argument(
        'checkpoint', nargs='?', help='a checkpoint, an export, or a work folder for its best'
    )
    parser.add_argument(
        '--pretrained', action='store_true', help='test the weights before training instead'
    )
    parser.add_argument(
        '--allow-leakage',
        action='store_true',
        help='score rows whose frames, video or drive the checkpoint was trained on',
    )
    parser.add_argument(
        '--out',
        metavar='FILE',
        help='save the predictions as they are made; a rerun resumes from this file',
    )
    parser.add_argument(
        '--log-prob',
        action='store_true',
        help="add each answer's log-probability to the file of --out",
    )
    parser.add_argument(
        '--probe',
        action='store_true',
        help="score again with blank frames, another clip's frames, and without each hint",
    )
    parser.add_argument('--report', metavar='FILE.html', help='write a page with every answer')
    parser.add_argument(
        '--submission', metavar='FILE.json', help="write the file that DriveLM's leaderboard takes"
    )
    parser.add_argument(
        '--team',
        metavar='FILE.json',
        help="the team's details for the submission: method, team, authors, email, institution "
        'and country',
    )
    options.add_engine_arguments(parser)
    options.add_endpoint_arguments(parser)
    options.add_judge_arguments(parser)
    parser.set_defaults(run=_test)


def _test(args: Namespace) -> str:
    from hopmm.apis.runs import checkpoint_to_test, test

    cfg = options.read_config(args)
    if judge := options.judge_options(args):
        if not isinstance(cfg.get('test_evaluator'), dict):
            raise UserError('the --judge flags need a test_evaluator that is one QAMetric')
        cfg.test_evaluator.update(judge)
    tested = {'endpoint': args.endpoint} if args.endpoint else {}
    if args.checkpoint or not args.endpoint:
        tested['checkpoint'] = (
            checkpoint_to_test(cfg, args.checkpoint, args.pretrained) or 'pretrained'
        )
        print(f'Checkpoint: {tested["checkpoint"]}')
    scores: dict[str, Any] = test(
        cfg,
        args.checkpoint,
        args.out,
        args.log_prob,
        args.probe,
        args.report,
        args.submission,
        args.team,
        **options.engine_options(args),
        **options.endpoint_options(args),
        pretrained=args.pretrained,
        allow_leakage=args.allow_leakage,
    )
    if scores and isinstance(cfg.test_evaluator, dict) and cfg.test_evaluator.get('judge_model'):
        scores = {**scores, 'judge_model': cfg.test_evaluator['judge_model']}
    scores = {**scores, **tested} if scores else {}
    return once(json.dumps(scores, indent=2, ensure_ascii=False, default=float))


def define_cache(parser: ArgumentParser) -> None:
    """Store the frozen features of a config's data on disk, and print the folder."""
    options.add_run_arguments(parser)
    parser.add_argument(
        '--folder', help="the cache folder (default: the config's feature_cache.folder)"
    )
    stages = ['train', 'val', 'test']
    parser.add_argument(
        '--data',
        nargs='+',
        choices=stages,
        default=stages,
        help='the dataloaders to cache (default: all)',
    )
    parser.set_defaults(run=_cache)


def _cache(args: Namespace) -> str:
    from hopmm.apis.caching import fill_cache

    cfg = options.read_config(args)
    if args.folder:
        cfg.merge_from_dict({'feature_cache.folder': args.folder})
    return once(fill_cache(cfg, args.data))


def define_study(parser: ArgumentParser) -> None:
    """Train and test a study's variants and seeds, and print the scores and paired differences."""
    parser.add_argument('study', help='a study file, or the name of one in configs/_studies_/')
    parser.add_argument(
        '--work-dir', help='the folder for the runs and the tables (default: work_dirs/STUDY)'
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        '--only',
        nargs='+',
        metavar='VARIANT',
        help='run only these variants; the tables still list all',
    )
    choice.add_argument(
        '--report',
        action='store_true',
        help='check the study and write its tables, but run nothing',
    )
    parser.add_argument(
        '--jobs', type=int, help='the number of parallel runs (default: as many as the GPUs allow)'
    )
    parser.add_argument(
        '--processes', type=int, help="the world size of each run (default: the study's)"
    )
    parser.add_argument(
        '--tiny',
        action='store_true',
        help='shrink the models to a few random layers, which need no pretrained weights',
    )
    parser.set_defaults(run=_study)


def _study(args: Namespace) -> Outcome:
    from hopmm.apis.study import run_study

    only = [] if args.report else args.only
    with exiting_at_second_ctrl_c():
        report = run_study(args.study, args.work_dir, only, args.jobs, args.processes, args.tiny)
    return Outcome(report.markdown, 1 if report.failed else 0)

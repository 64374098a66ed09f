"""Answer a config's test set, and print the scores as JSON."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from hopmm.cli.judge_options import add_judge_arguments, judge_options
from hopmm.cli.model_options import add_engine_arguments, engine_options
from hopmm.cli.run_options import add_run_arguments, once, read_config
from hopmm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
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
    add_engine_arguments(parser)
    add_judge_arguments(parser)


def run(args: Namespace) -> str:
    from hopmm.apis.runs import checkpoint_to_test, test

    cfg = read_config(args)
    if judge := judge_options(args):
        if not isinstance(cfg.get('test_evaluator'), dict):
            raise UserError('the --judge flags need a test_evaluator that is one QAMetric')
        cfg.test_evaluator.update(judge)
    checkpoint = checkpoint_to_test(cfg, args.checkpoint, args.pretrained) or 'pretrained'
    print(f'Checkpoint: {checkpoint}')
    scores: dict[str, Any] = test(
        cfg,
        args.checkpoint,
        args.out,
        args.log_prob,
        args.probe,
        args.report,
        args.submission,
        args.team,
        **engine_options(args),
        pretrained=args.pretrained,
        allow_leakage=args.allow_leakage,
    )
    if scores and isinstance(cfg.test_evaluator, dict) and cfg.test_evaluator.get('judge_model'):
        scores = {**scores, 'judge_model': cfg.test_evaluator['judge_model']}
    scores = {**scores, 'checkpoint': checkpoint} if scores else {}
    return once(json.dumps(scores, indent=2, ensure_ascii=False, default=float))

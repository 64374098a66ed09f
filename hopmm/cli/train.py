"""Train a model, and print the path of its last checkpoint."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.run_options import add_run_arguments, once, read_config
from hopmm.errors import UserError, require_positive_int
from hopmm.utils.processes import exiting_at_second_ctrl_c


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const=True,
        metavar='PATH',
        help='resume from this checkpoint, or from the last one in the work folder',
    )
    parser.add_argument('--no-validate', action='store_true', help='skip validation')
    parser.add_argument(
        '--dry-run',
        action='store_true',
        help='check the config, the data and the weights without training, and print the number '
        'of steps and the estimated memory',
    )
    parser.add_argument('--processes', type=int, help='the world size that --dry-run plans for')


def run(args: Namespace) -> str:
    from hopmm.apis.runs import train
    from hopmm.models.checkpoints.folder import LAST_CHECKPOINT

    cfg = read_config(args)
    if isinstance(args.resume, str):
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
        return dry_run(cfg, processes) if os.environ.get('RANK', '0') == '0' else ''
    if args.processes is not None:
        raise UserError('--processes is for --dry-run; to start several, use tools/dist_train.sh')
    with exiting_at_second_ctrl_c():
        return once(str(train(cfg)))

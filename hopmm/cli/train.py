"""Train a model, and print the path of its last checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.run_options import add_run_arguments, once, read_config


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const=True,
        metavar='PATH',
        help="go on from this checkpoint, or from the work folder's last",
    )
    parser.add_argument('--no-validate', action='store_true', help='skip validation')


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
    return once(str(train(cfg)))

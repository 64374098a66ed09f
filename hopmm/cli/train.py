"""Train a model, and print the path of its last checkpoint."""

from argparse import ArgumentParser, Namespace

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

    cfg = read_config(args)
    if args.resume:
        cfg.resume = True
        cfg.load_from = None if args.resume is True else args.resume
    if args.no_validate:
        cfg.val_cfg = None
    return once(str(train(cfg)))

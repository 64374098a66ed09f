"""Answer a config's test table, and print the scores as JSON."""

import json
from argparse import ArgumentParser, Namespace

from hopmm.cli.run_options import add_run_arguments, once, read_config


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        'checkpoint', nargs='?', help='a checkpoint or work folder (default: pretrained weights)'
    )
    parser.add_argument('--out', metavar='FILE', help='write the predictions, as JSON Lines')


def run(args: Namespace) -> str:
    from hopmm.apis.runs import test

    scores = test(read_config(args), args.checkpoint, args.out)
    return once(json.dumps(scores, indent=2, ensure_ascii=False, default=float))

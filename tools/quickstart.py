"""Fine-tune briefly on toy scenes or your own table, and print the accuracy before and after."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli import run_command


def run(args: Namespace) -> str:
    from hopmm.apis.quickstart import quickstart

    return quickstart(args.model, args.data, args.work_dir)


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        '--model',
        choices=['small', 'tiny'],
        default='small',
        help='small is the pretrained SmolVLM-256M; tiny is random and needs no download',
    )
    parser.add_argument('--data', type=Path, metavar='TABLE', help='a JSON Lines table')
    parser.add_argument('--work-dir', type=Path, help='the folder for logs and the checkpoint')
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))

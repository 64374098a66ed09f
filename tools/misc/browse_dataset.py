"""Show a config's samples as its model gets them: the frames in the encoder's view, and the prompt.

No weights are loaded.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli import run_command
from hopmm.cli.options import add_config_arguments, read_config


def run(args: Namespace) -> str:
    from hopmm.apis.browsing import browse

    return browse(read_config(args), args.phase, args.output_dir, args.start, args.number)


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument('--phase', choices=['train', 'val', 'test'], default='train')
    parser.add_argument('-o', '--output-dir', type=Path, default=Path('work_dirs', 'browse'))
    parser.add_argument('-n', '--number', type=int, default=8, help='the number of samples to show')
    parser.add_argument('--start', type=int, default=0, help='the index of the first sample')
    parser.set_defaults(run=run, work_dir=None)
    sys.exit(run_command(parser.parse_args()))

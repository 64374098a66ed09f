"""Make the 19-class label maps that the Cityscapes download lacks. Those that exist are kept."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.apis.data.cityscapes import convert_labels
from hopmm.cli import run_command


def run(args: Namespace) -> str:
    written, total = convert_labels(args.root)
    return f'Wrote {written} label maps; {total - written} were there'


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('root', type=Path, help='the folder that holds gtFine/ and leftImg8bit/')
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))

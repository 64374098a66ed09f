"""Print a config's parameters and FLOPs by part, and those of each fusion on its hints.

As in the paper, a FLOP is one multiply-add of a linear or convolutional layer. No weights are read.
"""

import sys
from argparse import ArgumentParser, Namespace

from hopmm.cli import run_command
from hopmm.cli.options import add_config_arguments, read_config
from hopmm.errors import require_positive_int


def run(args: Namespace) -> str:
    from hopmm.analysis.costs import count_costs

    for name, number in [('--frames', args.frames), *(('--shape', side) for side in args.shape)]:
        require_positive_int(name, number)
    return str(count_costs(read_config(args).model, args.frames, args.shape, args.question_tokens))


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument('--frames', type=int, default=1, help='the number of frames in the clip')
    parser.add_argument(
        '--shape',
        type=int,
        nargs=2,
        default=(720, 1280),
        metavar=('H', 'W'),
        help="each frame's height and width",
    )
    parser.add_argument(
        '--question-tokens', type=int, default=20, help="the question's length in tokens"
    )
    parser.set_defaults(run=run, work_dir=None)
    sys.exit(run_command(parser.parse_args()))

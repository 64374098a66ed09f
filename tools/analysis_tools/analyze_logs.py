"""Plot the training curves of one run or several, and print the picture's path."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli import run_command
from hopmm.errors import require_positive_int


def run(args: Namespace) -> str:
    from hopmm.visualization.curves import draw_curves, read_curves
    from hopmm.visualization.pictures import save_figure

    require_positive_int('--window', args.window)
    runs = {str(path): read_curves(path) for path in args.runs}
    usual = ('loss', 'lr', 'grad_norm', 'accuracy', 'lingo_judge', 'mIoU', 'cosine')
    keys = args.keys or [key for key in usual if any(key in curves for curves in runs.values())]
    save_figure(draw_curves(runs, keys, args.window), args.out)
    return str(args.out)


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        'runs', nargs='+', type=Path, metavar='WORK_DIR', help='work folders, or scalars.json files'
    )
    parser.add_argument(
        '--keys', nargs='+', help='the values to plot (default: loss, lr, grad_norm and the score)'
    )
    parser.add_argument(
        '--window',
        type=int,
        default=1,
        metavar='N',
        help='smooth the curves by averaging N points (default: 1)',
    )
    parser.add_argument(
        '--out',
        type=Path,
        default=Path('curves.png'),
        help='the picture to write (default: curves.png)',
    )
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))

"""Plot the training curves of one run or several, and print the picture's path."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hopmm.cli import run_command
from hopmm.errors import UserError, require_positive_int
from hopmm.visualization.pictures import plain, save_figure

Curves = dict[str, dict[int, float]]
"""For each logged key, its value at each step."""


def read_curves(run: Path) -> Curves:
    """From a work folder, with its resumed runs in order, or from one `scalars.json`."""
    files = [run] if run.is_file() else sorted(run.glob('*/vis_data/scalars.json'))
    if not files:
        raise UserError(f"{run}: no */vis_data/scalars.json in it; give one run's work folder")
    curves: Curves = {}
    for file in files:
        rows = _read_rows(file)
        if any('loss' in row for row in rows):  # and so no test run's
            for row in rows:
                for key in row.keys() - {'step', 'iter', 'epoch'}:
                    curves.setdefault(key, {})[row['step']] = row[key]
    if not curves:
        raise UserError(f'{run} has logged no training step yet')
    return curves


def draw_curves(runs: Mapping[str, Curves], keys: Sequence[str], window: int = 1) -> Figure:
    """One panel a key. `window` averages each point with those before it."""
    logged = sorted({key for curves in runs.values() for key in curves})
    if unknown := [key for key in keys if key not in logged]:
        raise UserError(f'{unknown[0]} was not logged; the keys are {", ".join(logged)}')
    figure = Figure((4.5 * len(keys), 3.5), layout='constrained')
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        axes.set(title=plain(key), xlabel='step')
        for number, (name, curves) in enumerate(runs.items()):
            steps = sorted(curves.get(key, {}))
            values = [curves[key][step] for step in steps]
            means = [np.mean(values[max(n - window, 0) : n]) for n in range(1, len(steps) + 1)]
            axes.plot(steps, means, f'C{number}', marker='.' if len(steps) < 30 else '')
            axes.lines[-1].set_label(f' {plain(name)}')  # a label with _ in front would be hidden
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8)
    return figure


def _read_rows(file: Path) -> list[dict]:
    *lines, unended = file.read_bytes().splitlines() or [b'']
    rows = []
    # A run that is still going, or was killed, may have written half of its last line.
    for number, line in enumerate(lines + [unended] * unended.rstrip().endswith(b'}'), start=1):
        try:
            if line.strip():
                rows.append({key: float(value) for key, value in json.loads(line).items()})
                rows[-1]['step'] = int(rows[-1]['step'])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file}, line {number}: not a row of mmengine's scalars") from error
    return rows


def run(args: Namespace) -> str:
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

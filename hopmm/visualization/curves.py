"""Training curves from the scalars that mmengine logs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hopmm.errors import UserError
from hopmm.visualization.pictures import plain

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

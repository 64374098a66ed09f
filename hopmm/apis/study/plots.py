"""Plots a study's results for its first metric, on all the test rows."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hopmm.apis.study.results import ALL, Result
from hopmm.apis.study.tables import label_of
from hopmm.evaluation import Estimate
from hopmm.visualization.figures import plain


def draw_results(results: Sequence[Result], reference: str) -> dict[str, Figure]:
    """Returns the figure `scores`, and `shares` too if any variant names a `curve`."""
    shown = [r for r in results if r.rows == ALL and r.metric == results[0].metric and r.score]
    figures = {'scores': _draw_scores(shown, reference)}
    if points := [each for each in shown if each.variant.curve]:
        figures['shares'] = _draw_shares(points)
    return figures


def _draw_scores(results: Sequence[Result], reference: str) -> Figure:
    figure = Figure((9, 1.2 + 0.35 * len(results)), layout='constrained')
    scores, differences = figure.subplots(1, 2, sharey=True)
    for row, each in enumerate(results):
        colour = 'C7' if each.variant.is_control else 'C0'
        _draw_interval(scores, row, each.score, colour)
        _draw_interval(differences, row, each.difference, colour)
        seeds = list(each.by_seed.values())
        scores.plot(seeds, [row] * len(seeds), 'k|', label=None if row else 'one seed')
        if (paper := each.variant.paper.get(each.metric)) is not None:
            scores.plot(paper, row, 'C3x', label="the paper's")
    scores.set_yticks(range(len(results)), [plain(label_of(each.variant)) for each in results])
    scores.set(xlabel=results[0].metric, ylim=(len(results) - 0.5, -0.5))
    differences.set_xlabel(plain(f'minus {reference}'))
    differences.axvline(0, color='k', linewidth=0.8)
    for axes in (scores, differences):
        axes.grid(axis='x', alpha=0.3)
    marks = {label: mark for mark, label in zip(*scores.get_legend_handles_labels(), strict=True)}
    figure.legend(marks.values(), marks, loc='outside upper right', ncols=2, fontsize=8)
    return figure


def _draw_interval(axes: Axes, row: int, estimate: Estimate | None, colour: str) -> None:
    if estimate is not None:
        axes.plot(estimate.value, row, f'{colour}o')
        if estimate.low is not None and estimate.high is not None:
            axes.plot([estimate.low, estimate.high], [row, row], colour)


def _draw_shares(results: Sequence[Result]) -> Figure:
    figure = Figure((5.5, 3.8), layout='constrained')
    axes = figure.subplots()
    for number, curve in enumerate(dict.fromkeys(each.variant.curve for each in results)):
        points = sorted((r for r in results if r.variant.curve == curve), key=lambda r: r.share)
        shares = [100 * each.share for each in points]
        scores = [each.score for each in points if each.score]
        axes.plot(shares, [s.value for s in scores], f'C{number}o-', label=f' {plain(str(curve))}')
        ends = [[s.value if end is None else end for end in s[1:]] for s in scores]
        lows, highs = zip(*ends, strict=True)
        axes.fill_between(shares, lows, highs, color=f'C{number}', alpha=0.15)
    axes.set(xlabel='share of the training clips (%)', ylabel=results[0].metric)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    return figure

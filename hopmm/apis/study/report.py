"""A study's results as Markdown, LaTeX, CSV and plots."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import isnan, nan
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hopmm.apis.study.plan import Variant
from hopmm.apis.study.results import ALL, Result
from hopmm.evaluation import Estimate
from hopmm.evaluation.bootstrap import format_estimate
from hopmm.evaluation.tables import Table
from hopmm.utils.files import write_text
from hopmm.visualization.pictures import plain, save_figure

_LATEX = {character: f'\\{character}' for character in '&%$#_{}'} | {
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
}


def write_results(
    folder: Path, results: Sequence[Result], reference: str, notes: Sequence[str]
) -> str:
    """Writes the tables, and plots the first metric on all the test rows. Returns the Markdown."""
    markdown = _as_markdown(results, reference, notes)
    write_text(folder / 'results.md', markdown)
    write_text(folder / 'results.tex', _as_latex(results, reference, notes))
    write_text(folder / 'results.csv', _as_csv([r for r in results if r.tag is None]))
    write_text(folder / 'tags.csv', _as_csv([r for r in results if r.tag]))
    shown = [r for r in results if r.rows == ALL and r.metric == results[0].metric and r.score]
    save_figure(_draw_scores(shown, reference), folder / 'scores.png')
    if points := [each for each in shown if each.variant.curve]:
        save_figure(_draw_shares(points), folder / 'shares.png')
    return markdown


def _label_of(variant: Variant) -> str:
    return variant.name + ' (control)' * variant.is_control


def _as_markdown(results: Sequence[Result], reference: str, notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r'[\\`*<|$&]|(?<!\w)_|\](?=\()', r'\\\g<0>', text)

    lines = []
    for title, (head, *rows) in _tables(results, reference):
        body = [f'| {" | ".join(map(escaped, row))} |' for row in (head, *rows)]
        lines += [f'### {escaped(title)}', '', body[0], '|---' * len(head) + '|', *body[1:], '']
    return '\n'.join([*lines, *(f'- {escaped(note)}' for note in notes), ''])


def _as_latex(results: Sequence[Result], reference: str, notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    lines = [r'% Needs \usepackage{booktabs}.', *(f'% {" ".join(note.split())}' for note in notes)]
    for title, table in _tables(results, reference):
        head, *rows = (' & '.join(map(escaped, row)) + r' \\' for row in table)
        lines += [r'\begin{table}', r'\centering', rf'\caption{{{escaped(title)}}}']
        lines += [rf'\begin{{tabular}}{{l{"r" * (len(table[0]) - 1)}}}', r'\toprule', head]
        lines += [r'\midrule', *rows, r'\bottomrule', r'\end{tabular}', r'\end{table}', '']
    return '\n'.join(lines)


def _as_csv(results: Sequence[Result]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator='\n')
    head = ['variant', 'control', 'share', 'rows', 'metric', 'seeds', 'score', 'low', 'high']
    writer.writerow([*head, 'difference', 'difference_low', 'difference_high', 'paper', 'left_out'])
    for each in results:
        variant = each.variant
        row = [variant.name, variant.is_control, each.share, each.rows, each.metric]
        figures = [len(each.by_seed), *_cells(each.score), *_cells(each.difference)]
        writer.writerow([*row, *figures, _paper_of(each), each.left_out])
    return text.getvalue()


def _tables(results: Sequence[Result], reference: str) -> Iterator[tuple[str, Table]]:
    untagged = (each for each in results if each.tag is None)
    for (rows, metric), members in groupby(untagged, lambda each: (each.rows, each.metric)):
        table = [['Variant', 'Score', f'Minus {reference}', 'Each seed', "The paper's"]]
        for each in members:
            seeds = (each.by_seed.get(seed, nan) for seed in each.variant.seeds)
            table.append(
                [
                    _label_of(each.variant),
                    _format_score(each) or 'not finished',
                    _format_difference(each),
                    ', '.join('-' if isnan(score) else f'{score:.1f}' for score in seeds),
                    str(_paper_of(each) or ''),
                ]
            )
        has_paper = any(row[-1] for row in table[1:])
        title = metric if rows == ALL else f'{metric}, {rows}'
        yield title, [row if has_paper else row[:-1] for row in table]
    yield from _tables_by_tag(results, reference)


def _tables_by_tag(results: Sequence[Result], reference: str) -> Iterator[tuple[str, Table]]:
    """Yields one table for each metric, with the tags on which it is defined."""
    tables: dict[str, Table] = {each.metric: [] for each in results}
    for each in results:
        if each.tag and each.score and each.score.defined_value is not None:
            figures = [_format_score(each), _format_difference(each)]
            tables[each.metric].append([each.tag, _label_of(each.variant), *figures])
    for metric, rows in tables.items():
        if rows:
            yield f'{metric}, by tag', [['Tag', 'Variant', 'Score', f'Minus {reference}'], *rows]


def _cells(estimate: Estimate | None) -> list[float | None]:
    return [estimate.defined_value, estimate.low, estimate.high] if estimate else [None] * 3


def _paper_of(result: Result) -> float | None:
    return result.variant.paper.get(result.metric) if result.rows == ALL else None


def _format_score(result: Result) -> str:
    left_out = f' ({result.left_out} left out)' if result.left_out else ''
    return (format_estimate(result.score, 1) if result.score else '') + left_out


def _format_difference(result: Result) -> str:
    return format_estimate(result.difference, 1, '+') if result.difference else ''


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
    scores.set_yticks(range(len(results)), [plain(_label_of(each.variant)) for each in results])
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

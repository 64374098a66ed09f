"""A study's results as Markdown, LaTeX and CSV."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from hopmm.evaluation import Estimate
from hopmm.evaluation.tables import Table
from hopmm.study.plan import Variant
from hopmm.study.results import ALL, Result

_LATEX = {character: f'\\{character}' for character in '&%$#_{}'} | {
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
}


def label_of(variant: Variant) -> str:
    return variant.name + ' (control)' * variant.is_control


def as_markdown(results: Sequence[Result], reference: str, notes: Sequence[str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r'[\\`*<|$&]|(?<!\w)_|\](?=\()', r'\\\g<0>', text)

    lines = []
    for title, (head, *rows) in _tables(results, reference):
        body = [f'| {" | ".join(map(plain, row))} |' for row in (head, *rows)]
        lines += [f'### {plain(title)}', '', body[0], '|---' * len(head) + '|', *body[1:], '']
    return '\n'.join([*lines, *(f'- {plain(note)}' for note in notes), ''])


def as_latex(results: Sequence[Result], reference: str, notes: Sequence[str]) -> str:
    def plain(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    lines = [r'% Needs \usepackage{booktabs}.', *(f'% {" ".join(note.split())}' for note in notes)]
    for title, table in _tables(results, reference):
        head, *rows = (' & '.join(map(plain, row)) + r' \\' for row in table)
        lines += [r'\begin{table}', r'\centering', rf'\caption{{{plain(title)}}}']
        lines += [rf'\begin{{tabular}}{{l{"r" * (len(table[0]) - 1)}}}', r'\toprule', head]
        lines += [r'\midrule', *rows, r'\bottomrule', r'\end{tabular}', r'\end{table}', '']
    return '\n'.join(lines)


def as_csv(results: Sequence[Result]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator='\n')
    head = ['variant', 'control', 'share', 'rows', 'metric', 'seeds', 'score', 'low', 'high']
    writer.writerow([*head, 'difference', 'difference_low', 'difference_high', 'paper'])
    for each in results:
        variant, none = each.variant, [None] * 3
        row = [variant.name, variant.is_control, each.share, each.rows, each.metric]
        figures = [len(each.by_seed), *(each.score or none), *(each.difference or none)]
        writer.writerow([*row, *figures, _paper_of(each)])
    return text.getvalue()


def _tables(results: Sequence[Result], reference: str) -> Iterator[tuple[str, Table]]:
    for (rows, metric), members in groupby(results, lambda each: (each.rows, each.metric)):
        table = [['Variant', 'Score', f'Minus {reference}', 'Each seed', "The paper's"]]
        for each in members:
            seeds = (each.by_seed.get(seed) for seed in each.variant.seeds)
            table.append(
                [
                    label_of(each.variant),
                    _spelt(each.score, '') or 'not finished',
                    _spelt(each.difference, '+'),
                    ', '.join('-' if score is None else f'{score:.1f}' for score in seeds),
                    str(_paper_of(each) or ''),
                ]
            )
        has_paper = any(row[-1] for row in table[1:])
        title = metric if rows == ALL else f'{metric}, {rows}'
        yield title, [row if has_paper else row[:-1] for row in table]


def _paper_of(result: Result) -> float | None:
    return result.variant.paper.get(result.metric) if result.rows == ALL else None


def _spelt(estimate: Estimate | None, sign: str) -> str:
    if estimate is None:
        return ''
    value, low, high = estimate
    return f'{value:{sign}.1f}' + ('' if low is None else f' [{low:.1f}, {high:.1f}]')

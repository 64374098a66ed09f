"""Scorecards as rows of text, for the terminal and the report."""

from collections.abc import Mapping, Sequence

from hopmm.evaluation.bootstrap import Estimate
from hopmm.evaluation.scoring import Scorecard

Table = list[list[str]]


def score_table(card: Scorecard) -> Table:
    groups = [(tag, card.rows_by_tag[tag], scores) for tag, scores in card.by_tag.items()]
    return [
        ['', 'samples', *card.metrics],
        *(
            [name, str(len(rows)), *cells_of(scores, card.left_out(rows))]
            for name, rows, scores in [*groups, ('All', range(len(card.records)), card.metrics)]
        ),
    ]


def cells_of(scores: Mapping[str, Estimate], left_out: Mapping[str, int]) -> list[str]:
    return [
        f'{score} ({left_out[name]} left out)' if name in left_out else str(score)
        for name, score in scores.items()
    ]


def probe_table(card: Scorecard, probes: Mapping[str, Scorecard]) -> Table:
    table = [['probe', *(cell for name in card.metrics for cell in (name, 'change'))]]
    for probe, probed in probes.items():
        changes = probed.minus(card, strict=False).values()
        pairs = zip(cells_of(probed.metrics, probed.left_out()), changes, strict=True)
        table.append([probe, *(str(cell) for pair in pairs for cell in pair)])
    return table


def footnotes(card: Scorecard) -> list[str]:
    count = len(set(card.units))
    head = f'95% intervals over {count} {card.unit_name}' if count > 1 else 'no intervals'
    return [head, *card.notes]


def as_columns(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return '\n'.join('  '.join(map(str.ljust, row, widths)).rstrip() for row in table)


def summary(card: Scorecard) -> str:
    return '\n'.join([as_columns(score_table(card)), *footnotes(card)])

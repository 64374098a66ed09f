"""Compare two files of predictions, and print the paired difference B minus A."""

import json
from argparse import ArgumentParser, Namespace

from hopmm.cli.file_options import add_scoring_arguments, scoring_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('a', metavar='A', help="the baseline's predictions")
    parser.add_argument('b', metavar='B', help='the predictions to compare with A')
    add_scoring_arguments(parser)


def run(args: Namespace) -> str:
    from hopmm.evaluation.files import score_files
    from hopmm.evaluation.tables import as_columns, cells_of, footnotes

    a, b = score_files([args.a, args.b], **scoring_options(args))
    differences = b.minus(a)
    notes = [f'A: {note}' for note in a.notes if note not in b.notes]
    notes += [note if note in a.notes else f'B: {note}' for note in b.notes]
    if not args.json:
        cells = (cells_of(card.metrics, card.left_out()) for card in (a, b))
        rows = zip(differences, *cells, map(str, differences.values()), strict=True)
        return '\n'.join([as_columns([['', 'A', 'B', 'B - A'], *rows]), footnotes(b)[0], *notes])
    metrics = {
        name: dict(
            a=a.metrics[name].defined_value,
            b=b.metrics[name].defined_value,
            difference=difference.defined_value,
            low=difference.low,
            high=difference.high,
        )
        for name, difference in differences.items()
    }
    for name, count in b.left_out().items():
        metrics[name]['left_out'] = count
    first = next(iter(metrics))
    result = {'samples': len(a.records), 'metric': first, **metrics[first], 'metrics': metrics}
    details = {'details': {'a': a.details, 'b': b.details}} if a.details else {}
    return json.dumps({**result, **details, 'notes': notes}, indent=2)

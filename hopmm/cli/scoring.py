"""The commands that score saved predictions: `score` and `compare`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from hopmm.cli import options
from hopmm.utils.files import check_output


def define_score(parser: ArgumentParser) -> None:
    """Score saved predictions, with 95% intervals."""
    parser.add_argument('predictions', help='a table with the columns id and answer')
    _add_scoring_arguments(parser)
    parser.add_argument('--report', metavar='FILE.html', help='write a page with every answer')
    parser.add_argument(
        '--lingoqa-csv', metavar='FILE', help="write the CSV that LingoQA's own scorer reads"
    )
    parser.set_defaults(run=_score)


def _score(args: Namespace) -> str:
    from hopmm.evaluation.benchmarks import write_lingoqa_csv
    from hopmm.evaluation.files import score_files
    from hopmm.evaluation.tables import summary

    for output in filter(None, (args.report, args.lingoqa_csv)):
        check_output(Path(output), inputs=[args.predictions, args.references])
    (card,) = score_files([args.predictions], **_scoring_options(args))
    if args.report:
        from hopmm.visualization.reports import write_report

        scored = {'Predictions': args.predictions, 'References': args.references}
        write_report(Path(args.report), card, scored=scored)
    if args.lingoqa_csv:
        write_lingoqa_csv(Path(args.lingoqa_csv), card.records, card.answers)
    return json.dumps(card.as_dict(), indent=2, ensure_ascii=False) if args.json else summary(card)


def define_compare(parser: ArgumentParser) -> None:
    """Compare two files of predictions, and print the paired difference B minus A."""
    parser.add_argument('a', metavar='A', help="the baseline's predictions")
    parser.add_argument('b', metavar='B', help='the predictions to compare with A')
    _add_scoring_arguments(parser)
    parser.set_defaults(run=_compare)


def _compare(args: Namespace) -> str:
    from hopmm.evaluation.files import score_files
    from hopmm.evaluation.tables import as_columns, cells_of, footnotes

    a, b = score_files([args.a, args.b], **_scoring_options(args))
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


def _add_scoring_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--references',
        required=True,
        metavar='FILE',
        help='the questions with their reference answers, in any supported format',
    )
    parser.add_argument(
        '--metrics',
        metavar='A,B',
        help='a comma-separated list from accuracy, token_f1, auroc, ece, llm_judge, lingo_judge, '
        "drivelm, bleu_1 to bleu_4, meteor, rouge_l, cider, spice and plugins' metrics (default: "
        "the benchmark's own, or else accuracy; sentences add token_f1, an LLM judge llm_judge, "
        'and choices auroc and ece)',
    )
    parser.add_argument(
        '--custom-imports',
        action='append',
        metavar='MODULE',
        help='a module that registers metrics; repeat the flag for several',
    )
    parser.add_argument(
        '--unit',
        choices=['clip', 'drive'],
        help='the unit that the intervals resample (default: a drive, or else a video, or else a '
        'clip)',
    )
    parser.add_argument(
        '--block', type=int, default=1, metavar='N', help='resample blocks of N consecutive clips'
    )
    parser.add_argument('--judge', metavar='NAME|DIR', help="Lingo-Judge's hub name or folder")
    parser.add_argument(
        '--allow-missing', action='store_true', help='count questions without a prediction as wrong'
    )
    parser.add_argument(
        '--shared-ids',
        action='store_true',
        help="score only the ids that all the files have, as LingoQA's scorer does",
    )
    parser.add_argument(
        '--allow-leakage',
        action='store_true',
        help='score labels on rows that their checkpoint was trained on',
    )
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    parser.add_argument(
        '--predictions-encoding',
        metavar='NAME',
        help='the encoding of the predictions; --encoding is that of the references',
    )
    options.add_reading_arguments(parser)
    options.add_model_labels_argument(parser)
    options.add_judge_arguments(parser)


def _scoring_options(args: Namespace) -> dict[str, Any]:
    from hopmm.evaluation import METRIC_NAMES, Resampling
    from hopmm.evaluation.llm_judge import optional_judge

    names = (args.metrics or '').replace(',', ' ').split()
    return {
        'references': args.references,
        'metrics': [name.lower() if name.lower() in METRIC_NAMES else name for name in names],
        'resampling': Resampling(args.unit, args.block),
        'allow_missing': args.allow_missing,
        'shared_ids': args.shared_ids,
        'allow_leakage': args.allow_leakage,
        'llm_judge': optional_judge(**options.judge_options(args)),
        **({'judge': args.judge} if args.judge else {}),
        'predictions_encoding': args.predictions_encoding,
        **options.reading_options(args),
    }

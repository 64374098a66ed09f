"""The arguments of commands that read a file of questions, or score against one."""

from argparse import ArgumentParser, Namespace
from typing import Any


def add_reading_arguments(parser: Any, prefix: str = '') -> None:
    parser.add_argument(
        f'--{prefix}format',
        help='table, llava, messages, lingoqa, drama, bddx or drivelm (default: detected)',
    )
    parser.add_argument(
        f'--{prefix}media-root',
        metavar='DIR',
        help="where relative paths start (default: the file's folder)",
    )
    parser.add_argument(
        f'--{prefix}split', help="a BDD-X list, a part of DRAMA, or a workbook's sheet"
    )
    parser.add_argument(
        f'--{prefix}encoding',
        metavar='NAME',
        help='of a text file, such as cp1251 or gbk (default: UTF-8, UTF-16 or Windows-1252)',
    )


def reading_options(args: Namespace, prefix: str = '') -> dict[str, Any]:
    keys = ('format', 'media_root', 'split', 'encoding')
    return {key: getattr(args, prefix + key, None) for key in keys}


def add_scoring_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('--references', required=True, metavar='FILE', help='in any format')
    parser.add_argument(
        '--metrics',
        metavar='A,B',
        help='of accuracy, auroc, ece, lingo_judge, bleu_1 to bleu_4, meteor, rouge_l, cider and '
        "spice (default: the benchmark's own, or accuracy; for choices, auroc and ece too)",
    )
    parser.add_argument(
        '--unit', choices=['clip', 'drive'], default='clip', help='what the intervals resample'
    )
    parser.add_argument(
        '--block', type=int, default=1, metavar='N', help='resample blocks of N consecutive clips'
    )
    parser.add_argument('--judge', metavar='NAME|DIR', help='where Lingo-Judge is')
    parser.add_argument('--allow-missing', action='store_true', help='count missing ids as wrong')
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    parser.add_argument(
        '--predictions-encoding', metavar='NAME', help='as --encoding is for the references'
    )
    add_reading_arguments(parser)


def scoring_options(args: Namespace) -> dict[str, Any]:
    from hopmm.evaluation import Resampling

    return {
        'references': args.references,
        'metrics': args.metrics and args.metrics.lower().replace(',', ' ').split(),
        'resampling': Resampling(args.unit, args.block),
        'allow_missing': args.allow_missing,
        **({'judge': args.judge} if args.judge else {}),
        'predictions_encoding': args.predictions_encoding,
        **reading_options(args),
    }

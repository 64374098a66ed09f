"""The arguments of commands that read a file of questions, or score against one."""

from argparse import ArgumentParser, Namespace
from typing import Any

from hopmm.cli.judge_options import add_judge_arguments, judge_options
from hopmm.cli.run_options import add_model_labels_argument


def add_reading_arguments(parser: Any, prefix: str = '') -> None:
    parser.add_argument(
        f'--{prefix}format',
        help='table, llava, messages, lingoqa, drama, bddx or drivelm (default: detected)',
    )
    parser.add_argument(
        f'--{prefix}media-root',
        metavar='DIR',
        help="the folder that relative image and video paths start from (default: the file's "
        'folder)',
    )
    parser.add_argument(
        f'--{prefix}split', help="a BDD-X list, a part of DRAMA, or a workbook's sheet"
    )
    parser.add_argument(
        f'--{prefix}encoding',
        metavar='NAME',
        help="a text file's encoding, such as cp1251 or gbk (default: detected)",
    )


def reading_options(args: Namespace, prefix: str = '') -> dict[str, Any]:
    keys = ('format', 'media_root', 'split', 'encoding')
    flags = {'model_labels': True} if getattr(args, 'model_labels', False) else {}
    return {key: getattr(args, prefix + key, None) for key in keys} | flags


def add_scoring_arguments(parser: ArgumentParser) -> None:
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
    add_reading_arguments(parser)
    add_model_labels_argument(parser)
    add_judge_arguments(parser)


def scoring_options(args: Namespace) -> dict[str, Any]:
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
        'llm_judge': optional_judge(**judge_options(args)),
        **({'judge': args.judge} if args.judge else {}),
        'predictions_encoding': args.predictions_encoding,
        **reading_options(args),
    }

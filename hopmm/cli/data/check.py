"""Describe a file of questions and list its problems. Exits with 1 if there are any."""

import json
from argparse import ArgumentParser, Namespace

from hopmm.cli.options import (
    add_model_labels_argument,
    add_reading_arguments,
    add_trust_arguments,
    reading_options,
)
from hopmm.cli.running import Outcome


def add_arguments(parser: ArgumentParser) -> None:
    """Describe a file of questions and list its problems. Exits with 1 if there are any."""
    parser.set_defaults(run=run)
    parser.add_argument('file', help='a file of questions, in any supported format')
    add_reading_arguments(parser)
    parser.add_argument(
        '--against',
        metavar='FILE',
        help='find the frames, clips and drives that are also in this file',
    )
    add_reading_arguments(parser.add_argument_group('for the file of --against'), 'against-')
    parser.add_argument(
        '--model',
        metavar='CONFIG',
        help='count the tokens for this model, and find the rows that are too long for it',
    )
    add_model_labels_argument(parser)
    add_trust_arguments(parser)
    parser.add_argument(
        '--quick',
        action='store_true',
        help='only check that images and videos exist, without decoding them',
    )
    parser.add_argument('--json', action='store_true', help='print one JSON object')


def run(args: Namespace) -> Outcome:
    from hopmm.apis.data.checking import check_data
    from hopmm.apis.data.describing import describe
    from hopmm.readers import RecordFile

    file = RecordFile(args.file, **reading_options(args))
    against, model = None, None
    if args.against:
        against = RecordFile(args.against, **reading_options(args, 'against_'))
    if args.model:
        from hopmm.apis.inferencer import HoPInferencer

        model = HoPInferencer(args.model, device='cpu').model
    report = check_data(file, against, model, decode=not args.quick)
    text = json.dumps(report, indent=2, ensure_ascii=False) if args.json else describe(report)
    return Outcome(text, 1 if report['problems'] else 0)

"""Score saved predictions, with 95% intervals."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.file_options import add_scoring_arguments, scoring_options
from hopmm.utils.files import check_output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('predictions', help='a table with the columns id and answer')
    add_scoring_arguments(parser)
    parser.add_argument('--report', metavar='FILE.html', help='write a page with every answer')
    parser.add_argument(
        '--lingoqa-csv', metavar='FILE', help="write the CSV that LingoQA's own scorer reads"
    )


def run(args: Namespace) -> str:
    from hopmm.evaluation.benchmarks import write_lingoqa_csv
    from hopmm.evaluation.files import score_files
    from hopmm.evaluation.tables import summary

    for output in filter(None, (args.report, args.lingoqa_csv)):
        check_output(Path(output), inputs=[args.predictions, args.references])
    (card,) = score_files([args.predictions], **scoring_options(args))
    if args.report:
        from hopmm.visualization.reports import write_report

        sources = {'Predictions': args.predictions, 'References': args.references}
        write_report(Path(args.report), card, sources=sources)
    if args.lingoqa_csv:
        write_lingoqa_csv(Path(args.lingoqa_csv), card.records, card.answers)
    return json.dumps(card.as_dict(), indent=2, ensure_ascii=False) if args.json else summary(card)

"""Ask questions about every window of a folder's videos, and write a table of the answers."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.file_options import add_reading_arguments, reading_options
from hopmm.cli.model_options import (
    add_choices_argument,
    add_engine_arguments,
    add_length_argument,
    add_model_arguments,
    add_processor_argument,
    engine_options,
    read_processor_argument,
)
from hopmm.cli.outcome import Outcome
from hopmm.cli.run_options import once


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        'footage', nargs='+', metavar='PATH', help='folders, videos and images; or one table'
    )
    asked = parser.add_mutually_exclusive_group()
    asked.add_argument('-q', '--question', action='append', metavar='TEXT', help='may be repeated')
    asked.add_argument(
        '--questions',
        type=Path,
        metavar='FILE',
        help='a table with question and choices, or a .txt file with a question a line',
    )
    add_choices_argument(parser)
    add_model_arguments(parser)
    add_engine_arguments(parser)
    parser.add_argument(
        '--out',
        required=True,
        metavar='FILE',
        help='.csv, .xlsx, .parquet or .jsonl; a rerun adds what is new',
    )
    parser.add_argument('--window', type=float, metavar='SECONDS', help='(default: 4)')
    parser.add_argument('--stride', type=float, metavar='SECONDS', help='(default: no overlap)')
    parser.add_argument(
        '--report', metavar='FILE.html', help='show the most and the least confident windows'
    )
    add_length_argument(parser)
    add_processor_argument(parser)
    parser.add_argument(
        '--batch-size', type=int, default=16, metavar='N', help='questions at once (default: 16)'
    )
    parser.add_argument(
        '--workers', type=int, default=2, metavar='N', help='that decode, for each GPU (default: 2)'
    )
    add_reading_arguments(parser.add_argument_group('for a table'))


def run(args: Namespace) -> Outcome:
    from hopmm.apis.label import label
    from hopmm.compat.glibc_malloc import keep_freed_memory

    keep_freed_memory()
    names = 'model', 'out', 'choices', 'window', 'stride', 'report', 'max_new_tokens', 'batch_size'
    summary = label(
        args.footage,
        args.questions or args.question or (),
        **{name: getattr(args, name) for name in (*names, 'workers', 'weights', 'device')},
        processor=read_processor_argument(args),
        reading=reading_options(args),
        **engine_options(args),
    )
    text = once(str(summary))
    # The first process alone fails, or the launcher would end it before it has spoken.
    return Outcome(text, int(bool(text and summary.problems)))

"""Ask questions about each time window of many videos, and write a table of the answers."""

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
        'footage',
        nargs='+',
        metavar='PATH',
        help='folders, videos and images, or one table that lists them',
    )
    asked = parser.add_mutually_exclusive_group()
    asked.add_argument(
        '-q',
        '--question',
        action='append',
        metavar='TEXT',
        help='a question; repeat the flag to ask several',
    )
    asked.add_argument(
        '--questions',
        type=Path,
        metavar='FILE',
        help='a table with the columns question and choices, or a .txt file with one question '
        'per line',
    )
    add_choices_argument(parser)
    add_model_arguments(parser)
    add_engine_arguments(parser)
    parser.add_argument(
        '--out',
        required=True,
        metavar='FILE',
        help='the table to write, as .csv, .xlsx, .parquet or .jsonl; a rerun computes only the '
        'missing answers',
    )
    parser.add_argument(
        '--window', type=float, metavar='SECONDS', help='the length of a window (default: 4)'
    )
    parser.add_argument(
        '--stride',
        type=float,
        metavar='SECONDS',
        help="the time from one window's start to the next (default: the window's length)",
    )
    parser.add_argument(
        '--report',
        metavar='FILE.html',
        help='write a page with the most and the least confident windows',
    )
    add_length_argument(parser)
    add_processor_argument(parser)
    parser.add_argument(
        '--batch-size',
        type=int,
        default=16,
        metavar='N',
        help='the number of questions in a batch (default: 16)',
    )
    parser.add_argument(
        '--workers',
        type=int,
        default=2,
        metavar='N',
        help='the number of processes that decode footage, per GPU (default: 2)',
    )
    add_reading_arguments(parser.add_argument_group('for a table'))


def run(args: Namespace) -> Outcome:
    from hopmm.apis.label import label
    from hopmm.utils.compat.cpu import keep_freed_memory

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
    # Only rank 0 exits with an error. Otherwise the launcher could kill it before it prints.
    return Outcome(text, int(bool(text and summary.problems)))

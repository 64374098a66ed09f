"""The command `label`, which labels footage, or searches an output that it has written."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli import options
from hopmm.cli.running import Outcome, once
from hopmm.errors import UserError

_SEARCH_FLAGS = 'events', 'report', 'corrections', 'threshold', 'gap'


def define_label(parser: ArgumentParser) -> None:
    """Ask questions about each time window of many videos, and write a table of the answers."""
    parser.add_argument(
        'footage',
        nargs='+',
        metavar='PATH',
        help='folders, videos and images, or one table that lists them; without a model, an output '
        'of this command, for its --events or --report',
    )
    asked = parser.add_mutually_exclusive_group()
    options.add_question_argument(asked, required=False)
    asked.add_argument(
        '--questions',
        type=Path,
        metavar='FILE',
        help='a table with the columns question and choices, or a .txt file with one question '
        'per line',
    )
    options.add_choices_argument(parser)
    options.add_model_arguments(parser, required=False)
    options.add_engine_arguments(parser)
    options.add_endpoint_arguments(parser)
    parser.add_argument(
        '--out',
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
    _add_search_arguments(parser)
    options.add_length_argument(parser)
    options.add_input_arguments(parser)
    parser.add_argument(
        '--batch-size',
        type=int,
        metavar='N',
        help='the number of questions in a batch, without --endpoint (default: 16)',
    )
    parser.add_argument(
        '--workers',
        type=int,
        default=2,
        metavar='N',
        help='the number of processes that decode footage, per GPU (default: 2)',
    )
    options.add_reading_arguments(parser.add_argument_group('for a table'))
    parser.set_defaults(run=_run)


def _add_search_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group('events and review').add_argument
    add('--events', metavar='FILE', help='write a table of the spans that have one answer')
    add('--report', metavar='FILE.html', help='write a page to review windows and see the events')
    add(
        '--corrections',
        nargs='+',
        action='extend',
        default=[],
        metavar='FILE',
        help='tables of checked rows, such as the page saves, which count in both',
    )
    add(
        '--threshold',
        type=float,
        metavar='P',
        help='the least confidence of a window in an event, or probability of "Yes." (default: '
        "the model's answer decides)",
    )
    add(
        '--gap',
        type=float,
        default=0.0,
        metavar='SECONDS',
        help='the longest stretch of other windows that an event may bridge (default: 0)',
    )


def _run(args: Namespace) -> Outcome | str:
    if not (args.events or args.report) and (args.corrections or args.threshold or args.gap):
        raise UserError('--corrections, --threshold and --gap go with --events or --report')
    if args.model or args.endpoint:
        if not args.out:
            raise UserError('name the table to write with --out')
        return _label(args)
    asks = args.out or args.question or args.questions or len(args.footage) > 1
    if asks or not (args.events or args.report) or Path(args.footage[0]).is_dir():
        raise UserError('name the model with --model, or a served one with --endpoint')
    from hopmm.apis.search import search

    events = search(args.footage[0], **{name: getattr(args, name) for name in _SEARCH_FLAGS})
    return f'{" and ".join(filter(None, (args.events, args.report)))}: {len(events)} events'


def _label(args: Namespace) -> Outcome:
    from hopmm.apis.label import label
    from hopmm.utils.compat.cpu import keep_freed_memory

    keep_freed_memory()
    names = 'model', 'out', 'choices', 'window', 'stride', 'max_new_tokens', 'batch_size'
    summary = label(
        args.footage,
        args.questions or args.question or (),
        **{name: getattr(args, name) for name in (*names, 'workers', 'weights', 'device')},
        **{name: getattr(args, name) for name in _SEARCH_FLAGS},
        **options.input_options(args),
        reading=options.reading_options(args),
        **options.engine_options(args),
        **options.endpoint_options(args),
    )
    text = once(str(summary))
    # Only rank 0 exits with an error. Otherwise the launcher could kill it before it prints.
    return Outcome(text, int(bool(text and summary.problems)))

"""The arguments and the reading that `convert` and `split` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from hopmm.cli.options import add_model_labels_argument, add_reading_arguments, reading_options


def add_rewriting_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('file', help='a file of questions, in any supported format')
    add_reading_arguments(parser)
    add_model_labels_argument(parser)
    parser.add_argument(
        '--max-bad-rows',
        type=int,
        default=0,
        metavar='N',
        help='skip up to N bad rows, and list them (default: 0)',
    )


def read_for_rewriting(args: Namespace) -> Iterator[Any]:
    """Yields the file's records, even without frames or answers, and prints the skipped rows."""
    from hopmm.media.archives import file_exists
    from hopmm.readers import Problem, RecordFile

    file, files = RecordFile(args.file, **reading_options(args)), set[str]()
    skipped: list[Problem] = []
    for record in file.records(args.max_bad_rows, skipped, needs_files=False, needs_answers=False):
        files.update(record.footage.files)
        yield record
    file.require_frames()
    for problem in skipped:
        print(f'Left out {problem}')
    file.source.notes['bad rows, left out'] += len(skipped)
    file.source.notes['images or videos not found'] += sum(not file_exists(f) for f in files)
    for note, count in (+file.source.notes).items():
        print(f'{count} {note}')

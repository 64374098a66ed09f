"""Convert a file of questions in any supported format to a JSON Lines table."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.data.rewriting import add_rewriting_arguments, read_for_rewriting
from hopmm.errors import UserError
from hopmm.utils.files import check_output


def add_arguments(parser: ArgumentParser) -> None:
    """Convert a file of questions in any supported format to a JSON Lines table."""
    parser.set_defaults(run=run)
    add_rewriting_arguments(parser)
    parser.add_argument('out', metavar='OUT.jsonl', type=Path, help='the table to write')


def run(args: Namespace) -> str:
    from hopmm.readers.writing import write_table

    if args.out.suffix.lower() != '.jsonl':
        raise UserError(f'{args.out}: the table is written as JSON Lines; end its name in .jsonl')
    check_output(args.out, inputs=[args.file])
    return f'{args.out}: {write_table(args.out, read_for_rewriting(args))} samples'

"""Check, split, convert or generate a file of questions."""

from argparse import ArgumentParser

from hopmm.cli.data import check, convert, generate, split
from hopmm.cli.subcommands import add_subcommands


def add_arguments(parser: ArgumentParser) -> None:
    add_subcommands(
        parser, {'check': check, 'split': split, 'convert': convert, 'generate': generate}
    )

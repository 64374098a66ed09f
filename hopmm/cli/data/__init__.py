"""Check, split, convert or generate a file of questions."""

from argparse import ArgumentParser

from hopmm.cli.data import check, convert, generate, split
from hopmm.cli.options import add_subcommands


def add_arguments(parser: ArgumentParser) -> None:
    """Check, split, convert or generate a file of questions."""
    modules = {'check': check, 'split': split, 'convert': convert, 'generate': generate}
    add_subcommands(parser, {name: module.add_arguments for name, module in modules.items()})

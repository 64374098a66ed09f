"""List the configs that can be given by name."""

from argparse import ArgumentParser, Namespace

from hopmm.config.catalog import list_models


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('pattern', nargs='?', default='*', help='a part of the name')


def run(args: Namespace) -> str:
    return '\n'.join(list_models(args.pattern))

"""List the configs that can be given by name."""

from argparse import ArgumentParser, Namespace

from hopmm.config.catalog import describe_models


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        'pattern', nargs='?', default='*', help='list only the names that contain this'
    )
    parser.add_argument(
        '-l',
        '--long',
        action='store_true',
        help="add each config's description, and the paper's score",
    )


def run(args: Namespace) -> str:
    entries = describe_models(args.pattern)
    if not args.long:
        return '\n'.join(entries)
    width = max(map(len, entries), default=0)
    return '\n'.join(
        f'{name:{width}}  {entry.get("Description", "")}'
        + ''.join(f" (the paper's {key}: {value})" for key, value in entry.get('Paper', {}).items())
        for name, entry in entries.items()
    )

"""Split a file into train.jsonl, val.jsonl and test.jsonl, keeping each drive or video whole."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.data.rewriting import add_rewriting_arguments, read_for_rewriting
from hopmm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    """Split a file into train.jsonl, val.jsonl and test.jsonl, keeping each drive or video whole."""  # noqa: E501
    parser.set_defaults(run=run)
    add_rewriting_arguments(parser)
    parser.add_argument('out', metavar='OUT_DIR', type=Path, help='the folder for the three files')
    parser.add_argument(
        '--by',
        choices=['drive', 'clip'],
        help='the unit that stays whole (default: a drive, or else a video, or else a clip)',
    )
    parser.add_argument(
        '--shares',
        nargs=3,
        type=float,
        default=[80, 10, 10],
        metavar=('TRAIN', 'VAL', 'TEST'),
        help="each part's share of the questions; 0 omits a part (default: 80 10 10)",
    )
    parser.add_argument('--seed', type=int, default=0, help='the seed of the shuffle (default: 0)')


def run(args: Namespace) -> str:
    from hopmm.apis.data.splitting import split_records
    from hopmm.readers.groups import name_groups
    from hopmm.readers.writing import write_table

    shares = dict(zip(('train', 'val', 'test'), args.shares, strict=True))
    paths = {name: args.out / f'{name}.jsonl' for name in shares}
    for path in paths.values():
        if path.exists():  # models may have been scored on it
            raise UserError(f'{path} exists; delete it, or name another folder')
    records = list(read_for_rewriting(args))
    parts = split_records(records, shares, args.by, args.seed)
    lines = [f'{paths[n]}: {write_table(paths[n], part)} samples' for n, part in parts.items()]
    by = args.by or name_groups(records).replace('s or', ' or').removesuffix('s')
    return '\n'.join([f'Split by {by} with seed {args.seed}', *lines])

"""Store the frozen features of a config's data on disk, and print the folder."""

from argparse import ArgumentParser, Namespace

from hopmm.cli.run_options import add_run_arguments, once, read_config


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        '--folder', help="the cache folder (default: the config's feature_cache.folder)"
    )
    stages = ['train', 'val', 'test']
    parser.add_argument(
        '--data',
        nargs='+',
        choices=stages,
        default=stages,
        help='the dataloaders to cache (default: all)',
    )


def run(args: Namespace) -> str:
    from hopmm.apis.caching import fill_cache

    cfg = read_config(args)
    if args.folder:
        cfg.merge_from_dict({'feature_cache.folder': args.folder})
    return once(fill_cache(cfg, args.data))

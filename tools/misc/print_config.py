"""Print a config with its `_base_` files and overrides merged, as a file that trains the same."""

import sys
from argparse import ArgumentParser

from hopmm.cli import run_command
from hopmm.cli.options import add_config_arguments, read_config

if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    parser.set_defaults(run=lambda args: read_config(args).pretty_text.strip(), work_dir=None)
    sys.exit(run_command(parser.parse_args()))

"""Train a config, and before it the heads and earlier stages that it needs, into work_dirs/.

Stages that have finished are skipped, and one that was stopped is resumed.
"""

import sys
from argparse import ArgumentParser, Namespace

from hopmm.cli import run_command
from hopmm.cli.options import add_config_arguments
from hopmm.errors import require_positive_int
from hopmm.utils.processes import exiting_at_second_ctrl_c


def run(args: Namespace) -> str:
    from hopmm.apis.stages import train_stages

    require_positive_int('the number of processes', args.processes)
    with exiting_at_second_ctrl_c():
        return str(train_stages(args.config, args.processes, args.tiny, args.cfg_options))


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument(
        'processes', type=int, nargs='?', default=1, help='the number of processes, one per GPU'
    )
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))

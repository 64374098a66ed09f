"""Train and test a study's variants and seeds, and print their scores and paired differences."""

from argparse import ArgumentParser, Namespace

from hopmm.cli.outcome import Outcome
from hopmm.utils.processes import exiting_at_second_ctrl_c


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('study', help='a study file, or the name of one in configs/_studies_/')
    parser.add_argument(
        '--work-dir', help='the folder for the runs and the tables (default: work_dirs/STUDY)'
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        '--only',
        nargs='+',
        metavar='VARIANT',
        help='run only these variants; the tables still list all',
    )
    choice.add_argument(
        '--report',
        action='store_true',
        help='check the study and write its tables, but run nothing',
    )
    parser.add_argument(
        '--jobs', type=int, help='the number of parallel runs (default: as many as the GPUs allow)'
    )
    parser.add_argument(
        '--processes', type=int, help="the world size of each run (default: the study's)"
    )
    parser.add_argument(
        '--tiny',
        action='store_true',
        help='shrink the models to a few random layers, which need no pretrained weights',
    )


def run(args: Namespace) -> Outcome:
    from hopmm.apis.study import run_study

    only = [] if args.report else args.only
    with exiting_at_second_ctrl_c():
        report = run_study(args.study, args.work_dir, only, args.jobs, args.processes, args.tiny)
    return Outcome(report.markdown, 1 if report.failed else 0)

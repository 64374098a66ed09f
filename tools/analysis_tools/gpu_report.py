"""Measure hopmm on one GPU, with no download and no data, and write one Markdown file."""

import math
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarking.gpu_report.running import write_report
from hopmm.cli import run_command
from hopmm.cli.outcome import Outcome
from hopmm.errors import UserError
from hopmm.utils.files import check_output


def run(args: Namespace) -> Outcome:
    if not 1 <= args.minutes < math.inf:
        raise UserError(f'--minutes must be 1 or more, not {args.minutes:g}')
    check_output(args.out, [])
    results = write_report(args.out, 60 * args.minutes, args.tiny)
    return Outcome(str(args.out), int(any('failed' in figures for figures in results.values())))


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--out', type=Path, default=Path('gpu-report.md'), metavar='FILE')
    parser.add_argument('--minutes', type=float, default=9.5, help='the time budget (default: 9.5)')
    parser.add_argument(
        '--tiny', action='store_true', help='rehearse with tiny models; needs no GPU'
    )
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))

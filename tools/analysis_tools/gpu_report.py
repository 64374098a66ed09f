"""Measure hopmm on one GPU, with no download and no data, and write one Markdown file."""

import json
import math
import os
import signal
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from benchmarking.gpu_jobs import CARD, JOBS, ROOT, Figures, Job
from benchmarking.gpu_page import render
from hopmm.cli import run_command
from hopmm.cli.running import Outcome
from hopmm.errors import UserError
from hopmm.utils.files import check_output, write_text
from hopmm.utils.processes import tied_to_this_process

_WORKER = [sys.executable, '-m', 'benchmarking.gpu_jobs']
_OVERRUN = 2  # how many times its share a job may take, at the cost of the later ones
_LEAST_SECONDS = 10  # less would go into the imports
_LOG_LINES = 30


def run(args: Namespace) -> Outcome:
    if not 1 <= args.minutes < math.inf:
        raise UserError(f'--minutes must be 1 or more, not {args.minutes:g}')
    check_output(args.out, [])
    results = write_report(args.out, 60 * args.minutes, args.tiny)
    return Outcome(str(args.out), int(any('failed' in figures for figures in results.values())))


def write_report(
    out: Path, seconds: float, tiny: bool = False, jobs: Sequence[Job] = JOBS
) -> dict[Job, Figures]:
    """Rewrites `out` after each job. A job's failure is a line in it, and stops no other."""
    start, results = monotonic(), dict[Job, Figures]()
    for number, job in enumerate(jobs):
        print(f'[{number + 1}/{len(jobs)}] {job.title}', file=sys.stderr, flush=True)
        to_come = [each.weight for each in jobs[number:] if not _missing_packages(each)]
        if missing := _missing_packages(job):
            figures: Figures = {'skipped': f'needs {", ".join(missing)}'}
        else:
            figures = run_job(job, time_limit(seconds - (monotonic() - start), to_come), tiny)
        if job == CARD and figures.get('device') != 'cuda' and not tiny:
            remedy = 'to rehearse on a CPU, run: make gpu-report TINY=1'
            raise UserError(
                f'found no GPU ({figures.get("failed", "PyTorch sees none")}); {remedy}'
            )
        if reason := figures.get('failed') or figures.get('skipped'):
            print(f'    {reason}', file=sys.stderr, flush=True)
        results[job] = figures
        write_text(out, render(jobs, results, tiny, monotonic() - start))
    return results


def time_limit(seconds_left: float, weights: Sequence[float]) -> float:
    """Returns the time limit of the first of these jobs. Time that it leaves goes to the others."""
    share = seconds_left * weights[0] / sum(weights)
    return min(seconds_left, max(_OVERRUN * share, _LEAST_SECONDS))


def run_job(job: Job, limit: float, tiny: bool) -> Figures:
    """Runs a job in a process of its own, for at most `limit` seconds."""
    if limit < _LEAST_SECONDS:
        return {'failed': 'no time was left for it; raise MINUTES'}
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        saved, log = Path(folder, 'figures.json'), Path(folder, 'log.txt')
        command = [*_WORKER, job.kind, json.dumps({**job.arguments, 'tiny': tiny}), str(saved)]
        with log.open('wb') as stream:
            streams: dict = dict(stdin=subprocess.DEVNULL, stdout=stream, stderr=stream)
            try:
                # In an empty folder, so that no config finds trained heads in work_dirs/.
                status = subprocess.call(
                    command, cwd=folder, env=_environment(), timeout=limit, **streams
                )
                fault = _describe_exit(status)
            except subprocess.TimeoutExpired:
                fault = f'stopped at its limit of {limit:.0f} s; raise MINUTES'
        figures = json.loads(saved.read_bytes()) if saved.exists() else {}
        if fault:
            figures.setdefault('failed', fault)
        if 'failed' in figures:
            lines = log.read_text('utf-8', 'replace').strip().splitlines()
            figures['log'] = '\n'.join(lines[-_LOG_LINES:])
    return figures


def _missing_packages(job: Job) -> list[str]:
    return [package for package in job.needs if not find_spec(package)]


def _describe_exit(status: int) -> str | None:
    if status >= 0:
        return f'crashed with status {status}' if status else None
    hint = ", as when the host's memory runs out" if status == -signal.SIGKILL else ''
    return f'ended by signal {-status}{hint}'


def _environment() -> dict[str, str]:
    paths = [
        str(ROOT),
        os.path.dirname(__file__),
        *filter(None, os.environ.get('PYTHONPATH', '').split(os.pathsep)),
    ]
    return {
        **os.environ,
        **tied_to_this_process(),
        # transformers' Trainer would spread over every card that it sees.
        'CUDA_VISIBLE_DEVICES': os.environ.get('CUDA_VISIBLE_DEVICES', '0').partition(',')[0],
        'HF_HUB_OFFLINE': '1',
        'PYTHONFAULTHANDLER': '1',
        'PYTHONPATH': os.pathsep.join(map(os.path.abspath, paths)),
        'PYTHONUNBUFFERED': '1',
    }


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--out', type=Path, default=Path('gpu-report.md'), metavar='FILE')
    parser.add_argument('--minutes', type=float, default=9.5, help='the time budget (default: 9.5)')
    parser.add_argument(
        '--tiny', action='store_true', help='rehearse with tiny models; needs no GPU'
    )
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))

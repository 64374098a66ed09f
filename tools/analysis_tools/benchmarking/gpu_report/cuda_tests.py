"""Runs the tests that need one GPU: those with a `skipif` whose reason has the word GPU."""

import os
import re
from typing import Any

import pytest

from benchmarking.gpu_report.plan import Note
from benchmarking.gpu_report.running import ROOT
from hopmm.errors import UserError

_ONE_GPU = re.compile(r'\bGPU\b')


def measure(note: Note, tiny: bool) -> None:
    os.chdir(ROOT)
    # Collecting the whole suite would import every extra.
    files = [
        str(file)
        for file in sorted(ROOT.glob('tests/**/test_*.py'))
        if re.search('cuda|gpu', file.read_text('utf-8'), re.IGNORECASE)
    ]
    if not files:
        raise UserError(f'{ROOT} has no tests; run the report from a clone of hopmm')
    options = ['-q', '--tb=short', '-p', 'no:cacheprovider', '--continue-on-collection-errors']
    if status := pytest.main([*options, *files], [CudaTests(note)]):
        note(failed=f'pytest ended with status {int(status)}')


class CudaTests:
    """A pytest plugin that selects those tests, and notes each one's outcome as it comes."""

    def __init__(self, note: Note) -> None:
        self.note = note
        self.outcomes: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [
            item for item in items if any(map(_asks_for_a_gpu, item.iter_markers('skipif')))
        ]
        self.outcomes |= {item.nodeid: 'not reached' for item in items}
        self.note(tests=self.outcomes)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.outcomes[report.nodeid] = 'failed to import'

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == 'call' or not report.passed:
            self.outcomes[report.nodeid] = report.outcome
            self.note(tests=self.outcomes)


def _asks_for_a_gpu(mark: Any) -> bool:
    return bool(_ONE_GPU.search(mark.kwargs.get('reason', '')))

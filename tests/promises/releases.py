"""A release's code, from git."""

import os
import subprocess
import sys
from pathlib import Path

from torch.testing import assert_close

from tests import pretrained
from tests.helpers import ROOT


def checked_out(commit, tmp_path_factory):
    archive = subprocess.run(['git', 'archive', commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pretrained.absent(f'git has no commit {commit}; run: git fetch --unshallow')
    folder = tmp_path_factory.mktemp(commit)
    subprocess.run(['tar', '-x', '-C', folder], input=archive.stdout, check=True)
    return folder


def stored_by(commit, tmp_path_factory, *arguments):
    """A folder with all that store_COMMIT.py writes, run by that commit's hopmm."""
    paths = [checked_out(commit, tmp_path_factory), ROOT / 'tests/startup']
    environment = {**os.environ, 'PYTHONPATH': os.pathsep.join(map(str, paths))}
    command = [sys.executable, Path(__file__).with_name(f'store_{commit}.py'), *arguments]
    folder = tmp_path_factory.mktemp('stored')
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


def assert_holds(now, then, where='it'):
    """`now` has all of `then`, with numbers to 1e-4. It may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f'{where}[{key!r}]')
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f'{where}[{index}]')
    elif isinstance(then, float):
        assert_close(float(now), then, atol=1e-4, rtol=0, msg=f'{where}: {now}, and was {then}')
    else:
        assert now == then, where

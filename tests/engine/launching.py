"""Real training processes, started as users start them."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from glob import glob

import psutil
import pytest
import torch

from hopmm.engine import HoPRunner
from tests.helpers import ROOT, free_port, read_rows, tiny_config, wake_fusion, write_rows

needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason='needs two GPUs')
DEVICES = ['cpu', pytest.param('cuda', marks=needs_gpus)]
FSDP2 = {'model_wrapper_cfg': {'type': 'FSDP2'}}


def write_run(toy_table, folder, options=None):
    """7 rows, of which every second is text only, and a start whose fusion is live."""
    rows = read_rows(toy_table)[:7]
    for index, row in enumerate(rows):
        row['images'] = [str(toy_table.parent / row['images'][0])] * [1, 0, 2, 0][index % 4]
        row['answer'] += ' Really.' * (index % 3)
    settings = {
        'train_dataloader': dict(batch_size=2, sampler=dict(shuffle=False)),
        'train_cfg': dict(max_epochs=2, global_batch_size=6),  # the second step has 1 sample
        'test_dataloader.batch_size': 2,
        'optim_wrapper.optimizer.lr': 1e-3,
    }
    table = write_rows(folder / 't.jsonl', rows)
    cfg = tiny_config(table, folder / 'one', settings)
    cfg.merge_from_dict(options or {})
    start = tiny_config(table, folder / 'start', settings)
    runner = HoPRunner.from_cfg(start)
    wake_fusion(runner.model)
    runner.save_checkpoint(folder, 'awake', save_optimizer=False)
    cfg.load_from = str(folder / 'awake')
    cfg.dump(str(folder / 'config.py'))
    return cfg, folder / 'config.py'


@pytest.fixture(autouse=True)
def on_cpus(request, monkeypatch):
    """So that any number of processes fits, unless the test is a CUDA twin."""
    # For plugins in tests/, a name that packages take too.
    monkeypatch.setenv('PYTHONPATH', str(ROOT), prepend=os.pathsep)
    if 'cuda' not in request.node.name:
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')


@contextmanager
def running(*command, **variables):
    env = {**os.environ, 'PYTHON': sys.executable, 'PORT': free_port(), **variables}
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process = psutil.Popen(list(map(str, command)), cwd=ROOT, env=env, **options)
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def wait_for(pattern, process, pause=0.02):
    deadline = time.monotonic() + 600
    while not glob(str(pattern)):
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[1]
        time.sleep(pause)


def ranks_of(launcher):
    return {int(child.environ()['RANK']): child for child in launcher.children()}

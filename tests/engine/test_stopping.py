"""Ctrl-C, a full disk, and what a killed run leaves running."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest
from mmengine.hooks import Hook

from hopmm.engine import HoPRunner
from hopmm.models.checkpoints.folder import Checkpoint
from tests.cli.test_commands import arguments
from tests.engine.launching import on_cpus, ranks_of, running, wait_for, write_run  # noqa: F401
from tests.helpers import HOP, error_of, logged, run_program, tiny_config

ENDLESS = {
    'train_cfg.max_iters': 10**5,
    'val_cfg': None,
    'train_dataloader.num_workers': 2,
    'default_hooks.checkpoint': dict(by_epoch=False, interval=10**5),
}


@pytest.fixture(autouse=True)
def heeding_ctrl_c():
    """A test run in a shell's background ignores it, and its children would too."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class Presses(Hook):
    """Ctrl-C in the second step, to the run and to its loader's workers, as a terminal sends it."""

    def __init__(self, times):
        self.times, self.earlier = times, psutil.Process().children()

    def after_train_iter(self, runner, **_):
        for _ in range(self.times if runner.iter == 1 else 0):
            workers = set(psutil.Process().children()) - set(self.earlier)
            assert workers
            for pid in [*(worker.pid for worker in workers), os.getpid()]:
                os.kill(pid, signal.SIGINT)
            time.sleep(0.3)


@pytest.mark.parametrize('times', [1, 2])
def test_ctrl_c_saves_and_a_second_does_not_wait(toy_table, tmp_path, times):
    options = {**ENDLESS, 'train_cfg.global_batch_size': 2, 'train_dataloader.num_workers': 1}
    del options['val_cfg']
    runner = HoPRunner.from_cfg(tiny_config(toy_table, tmp_path, options))
    runner.register_hook(Presses(times))
    with pytest.raises(KeyboardInterrupt) as stop:
        runner.train()
    assert signal.getsignal(signal.SIGINT) == signal.default_int_handler
    if times == 1:
        assert 'stopped by Ctrl-C after step 2' in str(stop.value)
        assert Checkpoint.open(tmp_path).meta['iter'] == 2
    else:
        assert not list(tmp_path.glob('iter_*'))


@pytest.mark.slow
@pytest.mark.parametrize('kilobytes', [0, 4, 64])
def test_a_disk_that_fills_at_any_point_gives_one_line(toy_table, tmp_path, kilobytes):
    limited = f'ulimit -f {kilobytes}; exec "$@"'
    command = [sys.executable, 'tools/train.py', HOP, *arguments(toy_table, tmp_path)]
    done = run_program('bash', '-c', limited, '-', *command)
    assert done.returncode == 2 and 'Traceback' not in done.stderr, done.stderr
    assert done.stderr.splitlines()[-1].startswith('hopmm: error: ')


@pytest.mark.skipif(not os.path.exists('/dev/full'), reason='needs /dev/full')
def test_a_log_on_a_full_disk_gives_one_line(toy_table, tmp_path, capsys, monkeypatch):
    build_logger = HoPRunner.build_logger
    monkeypatch.setattr(
        HoPRunner, 'build_logger', lambda self, **kw: build_logger(self, log_file='/dev/full', **kw)
    )
    message = error_of(capsys, 'train', HOP, *arguments(toy_table, tmp_path))
    assert message.endswith('cannot write /dev/full: No space left on device')


def assert_all_end(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 120
    while (left := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left


@pytest.mark.slow
def test_a_job_is_alone_in_its_folder_ends_whole_at_a_kill_and_saves_at_ctrl_c(toy_table, tmp_path):
    _, path = write_run(toy_table, tmp_path, ENDLESS)
    launch, folder = ['bash', 'tools/dist_train.sh', path, 2], tmp_path / 'one'
    with running(*launch) as first:
        wait_for(folder / '*/vis_data/scalars.json', first)
        ranks = ranks_of(first)
        for rank in ranks.values():
            rank.suspend()  # to leave the CPUs to the second job
        second = run_program(*launch)
        for rank in ranks.values():
            rank.resume()
        assert second.returncode == 2 and 'Traceback' not in second.stderr, second.stderr
        assert f'is being written by process {ranks[0].pid} ' in second.stderr
        family = first.children(recursive=True)
        first.kill()
        assert_all_end(family)

    for log in folder.glob('*/vis_data/scalars.json'):
        log.unlink()
    with running(*launch) as third:
        wait_for(folder / '*/vis_data/scalars.json', third)
        third.send_signal(signal.SIGINT)
        err = third.communicate(timeout=300)[1]
    assert third.returncode == 130 and 'Traceback' not in err, err
    assert Checkpoint.open(folder).meta['iter'] == len(logged(folder))


@pytest.mark.slow
def test_workers_with_batches_in_hand_end_with_their_parent():
    program = """
import functools, time
from torch.utils.data import DataLoader
from hopmm.engine.processes import start_patient_worker
start = functools.partial(start_patient_worker, None)
batches = iter(DataLoader([bytes(2**20)] * 99, num_workers=3, worker_init_fn=start))
print(len([next(batches) for _ in range(3)]), flush=True)
time.sleep(600)
"""
    with running(sys.executable, '-c', program) as parent:
        assert parent.stdout.readline() == '3\n'
        workers = parent.children()
        parent.kill()
        assert len(workers) == 3
        assert_all_end(workers)

"""Runs that are stopped, killed or lose a process."""

import random
import signal
import sys
import time

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm.apis import runs
from hopmm.config.loading import load_config
from hopmm.models.checkpoints.folder import Checkpoint
from tests.engine.launching import (
    DEVICES,
    FSDP2,
    kill,
    on_cpus,  # noqa: F401
    ranks_of,
    running,
    wait_for,
    write_run,
)
from tests.helpers import free_port, logged, run_program

pytestmark = pytest.mark.slow
STEPS = 30
LONG = {
    'train_cfg.max_iters': STEPS,
    'val_cfg': None,
    'train_dataloader.num_workers': 1,
    'default_hooks.checkpoint': dict(by_epoch=False, interval=1, max_keep_ckpts=1),
}


def weights(work_dir):
    return load_file(Checkpoint.open(work_dir).weights_file)


def test_after_kills_at_seeded_moments_the_run_ends_bit_for_bit_as_an_unbroken_one(
    toy_table, tmp_path
):
    _, path = write_run(
        toy_table, tmp_path, {**LONG, 'model.llm.architecture.attention_dropout': 0.1}
    )
    runs.train(load_config(path))
    broken, rng, step = tmp_path / 'broken', random.Random(0), 0
    command = [sys.executable, 'tools/train.py', path, '--work-dir', broken, '--resume']
    for _ in range(3):
        with running(*command) as process:
            # The first of these moments is in the middle of a save.
            wait_for(broken / (f'iter_{step + 2}' if step else '.iter_3.partial'), process, 0.001)
            time.sleep(rng.uniform(0, 0.3) if step else 0)
            kill(process)
        checkpoint = Checkpoint.open(broken)
        assert step < checkpoint.meta['iter'] < STEPS and checkpoint.read_training_state()
        step = checkpoint.meta['iter']
    runs.train(load_config(path, {'work_dir': str(broken), 'resume': True, 'load_from': None}))
    assert_close(weights(broken), weights(tmp_path / 'one'), atol=0, rtol=0)
    assert [p.name for p in broken.glob('*iter_*')] == [f'iter_{STEPS}']


@pytest.mark.parametrize('device', DEVICES)
def test_sigterm_saves_a_sharded_run_which_goes_on_in_any_number_of_processes(
    toy_table, tmp_path, device
):
    options = {**LONG, **FSDP2, 'randomness.deterministic': True}
    options['default_hooks.checkpoint'] = dict(by_epoch=False, interval=1000)
    _, path = write_run(toy_table, tmp_path, options)
    launch = ['bash', 'tools/dist_train.sh', path, 2, '--work-dir']
    assert run_program(*launch, tmp_path / 'unbroken').returncode == 0
    stopped = tmp_path / 'stopped'
    with running(*launch, stopped) as launcher:
        wait_for(stopped / '*/vis_data/scalars.json', launcher)
        launcher.terminate()
        err = launcher.communicate(timeout=300)[1]
    step = Checkpoint.open(stopped).meta['iter']
    assert launcher.returncode == 143 and 'Traceback' not in err, err
    assert f'stopped by SIGTERM after step {step}' in err and step == len(logged(stopped)) < STEPS

    runs.train(load_config(path, {'resume': True, 'load_from': str(stopped / f'iter_{step}')}))
    assert logged(tmp_path / 'one') == pytest.approx(logged(tmp_path / 'unbroken')[step:], rel=2e-2)
    assert run_program(*launch, stopped, '--resume').returncode == 0
    assert_close(weights(stopped), weights(tmp_path / 'unbroken'), atol=0, rtol=0)


@pytest.mark.parametrize('fate', [signal.SIGKILL, signal.SIGSTOP], ids=['dead', 'silent'])
def test_a_process_lost_on_one_node_ends_the_other_node_too(toy_table, tmp_path, fate):
    options = {**LONG, 'train_cfg.max_iters': 10000, 'env_cfg.dist_cfg.patience': 10}
    command = ['bash', 'tools/dist_train.sh', write_run(toy_table, tmp_path, options)[1], 1]
    job = {'NNODES': '2', 'MASTER_ADDR': '127.0.0.1', 'PORT': free_port()}
    with (
        running(*command, **job, NODE_RANK='0') as first,
        running(*command, **job, NODE_RANK='1') as second,
    ):
        wait_for(tmp_path / 'one' / 'last_checkpoint', first)
        ranks_of(second)[1].send_signal(fate)
        err = first.communicate(timeout=200)[1]
    assert first.returncode != 0
    assert ('process 1 has been silent for 10 s' in err) == (fate == signal.SIGSTOP)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / 'one').values())

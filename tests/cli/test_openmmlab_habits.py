"""The flags and tools that OpenMMLab job scripts use."""

import os
import sys
from collections import Counter
from unittest.mock import patch

import pytest
from mmengine.config import Config

from hopmm.apis import runs
from hopmm.cli.launchers import adopt_launcher
from hopmm.config.catalog import list_models
from hopmm.config.loading import load_config
from tests.engine.launching import on_cpus, running, write_run  # noqa: F401
from tests.helpers import HOP, ROOT, error_of, free_port, logged, output_of, run_program

TORCHRUN = ('RANK', 'WORLD_SIZE', 'LOCAL_RANK', 'MASTER_ADDR', 'MASTER_PORT')
SLURM = dict(SLURM_PROCID='9', SLURM_NTASKS='16', SLURM_LOCALID='1', SLURM_STEP_NODELIST='n[3-4]')
MPI = {
    f'OMPI_COMM_WORLD_{name}': value
    for name, value in dict(RANK='9', SIZE='16', LOCAL_RANK='1', LOCAL_SIZE='8').items()
}


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    script = tmp_path / 'scontrol'
    script.write_text('#!/bin/bash\n[[ "$*" == "show hostnames n[3-4]" ]] && printf "n3\\nn4\\n"')
    script.chmod(0o755)
    monkeypatch.setenv('PATH', str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize(
    ('launcher', 'variables', 'expected'),
    [
        ('slurm', SLURM, '9 16 1 n3 29500'),
        ('slurm', SLURM | dict(MASTER_ADDR='head', MASTER_PORT='7'), '9 16 1 head 7'),
        ('slurm', SLURM | dict(MASTER_PORT='7'), '9 16 1 n3 7'),
        ('slurm', SLURM | dict(zip(TORCHRUN, '012ab', strict=True)), '0 1 2 a b'),
        ('mpi', MPI | dict(MASTER_ADDR='head'), '9 16 1 head 29500'),
        ('mpi', MPI | dict(OMPI_COMM_WORLD_LOCAL_SIZE='16'), '9 16 1 127.0.0.1 29500'),
    ],
)
def test_a_launchers_variables_become_torchruns(scontrol, launcher, variables, expected):
    with patch.dict(os.environ, variables):
        adopt_launcher(launcher)
        assert [os.environ[name] for name in TORCHRUN] == expected.split()


@pytest.mark.parametrize(('launcher', 'program'), [('pytorch', 'torchrun'), ('slurm', 'srun')])
def test_a_launcher_that_did_not_start_the_process_is_refused(launcher, program, capsys):
    for command in ('train', 'test'):
        assert f'with {program}' in error_of(capsys, command, HOP, '--launcher', launcher)


@pytest.mark.parametrize(('written', 'used'), [('fp32', 'auto'), ('bf16', 'bf16')])
def test_amp_overrules_fp32_and_resume_takes_auto(written, used, tmp_path, monkeypatch, capsys):
    trained = []
    monkeypatch.setattr(runs, 'train', trained.append)
    flags = '--amp', '--launcher', 'none', '--local_rank', 0, '--resume', 'auto'
    options = '--cfg-options', f'precision={written}'
    output_of(capsys, 'train', HOP, '--work-dir', tmp_path, *flags, *options)
    assert (trained[0].precision, trained[0].load_from) == (used, None)


@pytest.mark.slow
def test_two_slurm_tasks_train_as_one_process_does(toy_table, tmp_path):
    cfg, path = write_run(toy_table, tmp_path)
    runs.train(cfg)
    job = dict(SLURM_NTASKS='2', MASTER_ADDR='127.0.0.1', MASTER_PORT=free_port())
    train = sys.executable, 'tools/train.py', path, '--launcher=slurm', '--work-dir', tmp_path / '2'
    with (
        running(*train, **job, SLURM_PROCID='0', SLURM_LOCALID='0') as first,
        running(*train, **job, SLURM_PROCID='1', SLURM_LOCALID='1') as second,
    ):
        (out, err), (silence, more) = first.communicate(timeout=600), second.communicate(timeout=60)
    assert first.returncode == second.returncode == 0 and 'Traceback' not in err + more, err + more
    assert (out, silence) == (f'{tmp_path / "2/iter_4"}\n', '') and '2 process(es)' in err
    assert logged(tmp_path / '2') == pytest.approx(logged(tmp_path / 'one'), rel=1e-3)


@pytest.mark.slow
def test_the_printed_config_is_the_merged_one(tmp_path):
    tool = sys.executable, 'tools/misc/print_config.py', HOP
    done = run_program(*tool, '--cfg-options', 'model.hints.semantic.top_k=3')
    (tmp_path / 'printed.py').write_text(done.stdout)
    expected = load_config(HOP, {'model.hints.semantic.top_k': 3, 'work_dir': f'work_dirs/{HOP}'})
    assert Config.fromfile(tmp_path / 'printed.py').to_dict() == expected.to_dict()


def test_mim_finds_each_config_once():
    """It searches every folder for a file's name."""
    names = Counter(path.stem for path in (ROOT / 'configs').rglob('*.py'))
    assert {names[name] for name in list_models()} == {1}


def test_list_ignores_case_and_says_when_nothing_matches(capsys):
    assert 'drama' in output_of(capsys, 'list', 'DRAMA')
    assert "no name contains 'carla'" in error_of(capsys, 'list', 'carla')

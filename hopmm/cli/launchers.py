"""OpenMMLab's `--launcher`. hopmm reads torchrun's variables, so the others' are translated."""

import os
import subprocess
from argparse import SUPPRESS, ArgumentParser

from hopmm.errors import UserError

_PROGRAMS = {'pytorch': 'torchrun', 'slurm': 'srun', 'mpi': 'mpirun'}


def add_launcher_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--launcher',
        choices=['none', *_PROGRAMS],
        default='none',
        help='what has started one process for each GPU; torchrun is also detected without this',
    )
    # torch.distributed.launch passes it, and also sets LOCAL_RANK.
    parser.add_argument('--local-rank', '--local_rank', help=SUPPRESS)


def adopt_launcher(launcher: str) -> None:
    """Sets torchrun's variables from the launcher's."""
    if launcher == 'none' or 'LOCAL_RANK' in os.environ:
        return
    try:
        if launcher == 'pytorch':
            raise KeyError('LOCAL_RANK')
        os.environ.update(_from_slurm() if launcher == 'slurm' else _from_mpi())
    except KeyError as error:
        raise UserError(
            f'--launcher {launcher} needs ${error.args[0]}, which is not set; start the processes '
            f'with {_PROGRAMS[launcher]}, or use tools/dist_train.sh'
        ) from error
    os.environ.setdefault('MASTER_PORT', '29500')


def _from_slurm() -> dict[str, str]:
    env = os.environ
    return {
        'RANK': env['SLURM_PROCID'],
        'WORLD_SIZE': env['SLURM_NTASKS'],
        'LOCAL_RANK': env['SLURM_LOCALID'],
        'MASTER_ADDR': env.get('MASTER_ADDR') or _first_node(env['SLURM_STEP_NODELIST']),
    }


def _from_mpi() -> dict[str, str]:
    env = os.environ
    is_one_node = env['OMPI_COMM_WORLD_SIZE'] == env['OMPI_COMM_WORLD_LOCAL_SIZE']
    return {
        'RANK': env['OMPI_COMM_WORLD_RANK'],
        'WORLD_SIZE': env['OMPI_COMM_WORLD_SIZE'],
        'LOCAL_RANK': env['OMPI_COMM_WORLD_LOCAL_RANK'],
        'MASTER_ADDR': '127.0.0.1' if is_one_node else env['MASTER_ADDR'],
    }


def _first_node(nodes: str) -> str:
    try:
        names = subprocess.check_output(['scontrol', 'show', 'hostnames', nodes], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f'scontrol cannot name the first of {nodes}; set MASTER_ADDR') from error
    return names.split()[0]

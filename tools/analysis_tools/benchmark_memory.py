"""Trains a few steps in one process, with DDP and with FSDP2, to check the memory estimates.

It measures host memory on Linux, so run it on CPUs. It needs hopmm's `dev` extra.
"""

import re
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarking.processes import HOPMM, peaks_of

LAUNCH = ['bash', Path(__file__).parents[1] / 'launch.sh']
ENGINES = {'One process': (1, []), 'DDP': (2, []), 'FSDP2': (2, ['model_wrapper_cfg.type=FSDP2'])}
SHORT = [
    *('train_cfg.max_iters=3', 'train_dataloader.batch_size=4', 'train_dataloader.num_workers=0'),
    *('default_hooks.checkpoint=None', 'feature_cache.max_gb=0'),
]


def measure(train: list[str], processes: int) -> str:
    dry_run = [*HOPMM, *train, '--dry-run', f'--processes={processes}']
    print(plan := subprocess.check_output(dry_run, text=True), file=sys.stderr)
    estimate = float(re.findall(r'all +([\d.]+)', plan)[0])
    _, *children = peaks_of([*LAUNCH, str(processes), '-m', 'hopmm.cli', *train])
    ranks = (peak / 1e9 for peak in sorted(children)[-processes:])
    measured = ', '.join(f'{peak:.2f} ({peak / estimate - 1:+.0%})' for peak in ranks)
    return f'estimated {estimate} GB; measured {measured}'


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('config', nargs='?', default='smolvlm-256m_camvid')
    config = parser.parse_args().config
    for name, (processes, options) in ENGINES.items():
        with TemporaryDirectory() as folder:
            train = ['train', config, '--no-validate', '--work-dir', folder]
            train += ['--cfg-options', *SHORT, *options]
            print(f'{name}: {measure(train, processes)}', flush=True)

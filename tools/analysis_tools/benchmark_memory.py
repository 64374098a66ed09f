"""Trains a few steps in one process, with DDP and with FSDP2, to check the memory estimates.

It measures host memory on Linux, so run it on CPUs. It needs hopmm's `dev` extra.
"""

import re
import subprocess
import sys
import time
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarking.timing import peak_host_bytes

ENGINES = {'One process': (1, []), 'DDP': (2, []), 'FSDP2': (2, ['model_wrapper_cfg.type=FSDP2'])}
SHORT = [
    *('train_cfg.max_iters=3', 'train_dataloader.batch_size=4', 'train_dataloader.num_workers=0'),
    *('default_hooks.checkpoint=None', 'feature_cache.max_gb=0'),
]


def peaks_of(processes: int, arguments: list[str]) -> list[float]:
    launch = ['bash', Path(__file__).parents[1] / 'launch.sh', str(processes), '-m', 'hopmm.cli']
    job, peaks = psutil.Popen([*launch, *arguments], stdout=subprocess.DEVNULL), {}
    while job.poll() is None:
        with suppress(psutil.Error, OSError, IndexError, KeyError):  # it may just have ended
            for rank in job.children():
                peaks[rank.environ()['RANK']] = peak_host_bytes(rank.pid)
        time.sleep(0.2)
    if job.returncode:
        sys.exit(job.returncode)
    return [peaks[rank] / 1e9 for rank in sorted(peaks)]


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('config', nargs='?', default='smolvlm-256m_camvid')
    config = parser.parse_args().config
    for name, (processes, options) in ENGINES.items():
        with TemporaryDirectory() as folder:
            train = ['train', config, '--no-validate', '--work-dir', folder]
            train += ['--cfg-options', *SHORT, *options]
            dry = [
                sys.executable,
                '-m',
                'hopmm.cli',
                *train,
                '--dry-run',
                f'--processes={processes}',
            ]
            plan = subprocess.check_output(dry, text=True)
            print(plan, file=sys.stderr)
            estimate = float(re.findall(r'all +([\d.]+)', plan)[0])
            peaks = [
                f'{peak:.2f} ({peak / estimate - 1:+.0%})' for peak in peaks_of(processes, train)
            ]
            print(f'{name}: estimated {estimate} GB; measured {", ".join(peaks)}', flush=True)

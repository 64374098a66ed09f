"""Times `hopmm label` against transformers, or measures its memory as the footage grows."""

import sys
import time
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from mmengine.config import Config

from benchmarking.labelling import CHOICES, QUESTIONS, against_transformers, write_noise_video
from benchmarking.setting import Setting
from benchmarking.timing import peak_host_bytes
from hopmm.config.loading import load_config
from hopmm.models.runtime.precision import choose_precision
from hopmm.models.tiny import shrink
from hopmm.utils.compat.glibc_malloc import keep_freed_memory
from hopmm.utils.devices import default_device

FLEETS = [(100, 4), (1000, 4), (1, 60), (1, 3600)]  # videos, and each one's seconds


def measure_speed(cfg: Config, folder: Path, seconds: int, rounds: int) -> None:
    keep_freed_memory()  # for both sides
    device = default_device()
    precision = choose_precision(cfg.get('precision', 'auto'), device)
    work = dict(frames=5, questions=len(QUESTIONS), tokens=3, batch_size=16, rounds=rounds)
    video = write_noise_video(folder / 'drive.mp4', seconds, (1280, 720), rate=30)
    results = against_transformers(Setting(cfg, device, precision, False, **work), video)
    peer = median(results['transformers'].seconds)
    for name, each in results.items():
        own, spread = median(each.seconds), f'{min(each.seconds):.2f} to {max(each.seconds):.2f}'
        print(f'{name}: {own:.2f} s a window ({spread}), {peer / own:.2f}x')


def measure_memory(cfg: Config, folder: Path) -> None:
    """Measures peak memory with the config's tiny model. Linux only."""
    Config(dict(model=shrink(cfg.model))).dump(str(folder / 'tiny.py'))
    for count, seconds in FLEETS:
        (fleet := folder / f'{count}x{seconds}').mkdir()
        for number in range(count):
            write_noise_video(fleet / f'{number}.mp4', seconds, (320, 180), rate=5, seed=number)
        command = [sys.executable, '-m', 'hopmm.cli', 'label', fleet, '--choices', *CHOICES]
        command += ['--model', folder / 'tiny.py', '--out', fleet / 'labels.csv']
        main, *workers = peak_megabytes([*command, *(f'-q={text}' for text in QUESTIONS)])
        print(f'{count} x {seconds} s: {main:.0f} MB, and {max(workers):.0f} MB in a worker')


def peak_megabytes(command: list) -> list[float]:
    """Runs a command, and returns the peak memory of its process and then of each child."""
    job, peaks = psutil.Popen(command), {}
    while job.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # it may just have ended
            for process in (job, *job.children()):
                peaks[process.pid] = peak_host_bytes(process.pid) / 1e6
        time.sleep(0.1)
    if job.returncode:
        sys.exit(job.returncode)
    return list(peaks.values())


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('config', nargs='?', default='smolvlm-256m_camvid')
    parser.add_argument('--memory', action='store_true', help='measure memory instead of speed')
    parser.add_argument(
        '--seconds', type=int, default=25, help='the length of the video that is timed'
    )
    parser.add_argument('--rounds', type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if args.memory:
            measure_memory(load_config(args.config), Path(scratch))
        else:
            measure_speed(load_config(args.config), Path(scratch), args.seconds, args.rounds)

"""Times SigLIP's tower on a CPU: with glibc's defaults, with freed memory kept, and compiled."""

import os
from argparse import ArgumentParser
from collections.abc import Callable
from statistics import median
from timeit import repeat
from typing import Any

import torch

from hopmm.config.loading import load_config
from hopmm.models.runtime import build_model
from hopmm.models.runtime.precision import has_native_bf16
from hopmm.utils.compat.cpu import keep_freed_memory

ROUNDS = 5


def measure(name: str, run: Callable, images: torch.Tensor) -> None:
    first = repeat(lambda: run(pixel_values=images), number=1, repeat=1)[0]
    before = os.times()
    seconds = repeat(lambda: run(pixel_values=images), number=1, repeat=ROUNDS)
    user, system = (os.times()[kind] - before[kind] for kind in (0, 1))
    print(
        f'{name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), '
        f'{system / (user + system):.0%} of it system time; the first call took {first:.0f} s'
    )


def main(frames: int) -> None:
    cpu = torch.device('cpu')
    model: Any = build_model(load_config('smolvlm-256m_camvid').model, cpu)
    tower, images = model.encoder.tower.eval(), torch.randn(frames, 3, 512, 512)
    with torch.no_grad(), torch.autocast('cpu', torch.bfloat16, has_native_bf16(cpu)):
        measure("glibc's defaults", tower, images)
        keep_freed_memory()
        measure('freed memory kept', tower, images)
        measure('the same, compiled', torch.compile(tower), images)


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--frames', type=int, default=5, help='the number of frames in each call')
    main(parser.parse_args().frames)

"""Times SigLIP's tower on a CPU: with glibc's defaults, with freed memory kept, and compiled."""

import os
from argparse import ArgumentParser
from collections.abc import Callable
from timeit import repeat
from typing import Any

import torch

from benchmarking.timing import spread
from hopmm.config.loading import load_config
from hopmm.models.runtime import build_model
from hopmm.models.runtime.precision import has_native_bf16
from hopmm.utils.compat.cpu import keep_freed_memory

FRAMES, ROUNDS = 5, 5


def measure(name: str, run: Callable, images: torch.Tensor) -> None:
    first = repeat(lambda: run(pixel_values=images), number=1, repeat=1)[0]
    before = os.times()
    seconds = repeat(lambda: run(pixel_values=images), number=1, repeat=ROUNDS)
    user, system = (os.times()[kind] - before[kind] for kind in (0, 1))
    share = f'{system / (user + system):.0%} of it system time'
    print(f'{name}: {spread(seconds)} s, {share}; the first call took {first:.0f} s')


def main() -> None:
    cpu = torch.device('cpu')
    model: Any = build_model(load_config('smolvlm-256m_camvid').model, cpu)
    tower, images = model.encoder.tower.eval(), torch.randn(FRAMES, 3, 512, 512)
    with torch.no_grad(), torch.autocast('cpu', torch.bfloat16, has_native_bf16(cpu)):
        measure("glibc's defaults", tower, images)
        keep_freed_memory()
        measure('freed memory kept', tower, images)
        measure('the same, compiled', torch.compile(tower), images)


if __name__ == '__main__':
    ArgumentParser(description=__doc__).parse_args()
    main()

"""Times what a training process does outside the model for one sample of new 1080p frames.

The model is the paper's with tiny layers, but its parts get pictures of their true sizes.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import thread_time
from typing import Any
from unittest.mock import patch

import torch
from mmengine.hooks import Hook

from benchmarking.hd_table import write_hd_table
from benchmarking.setting import Setting
from benchmarking.training import build_runner
from hopmm.config.loading import load_config
from hopmm.engine.loading import PreparingLoader
from hopmm.models.llms.prompt import PromptEncoder
from hopmm.models.tiny import shrink
from hopmm.structures import Frame
from hopmm.structures.renderings import Pictures


class HostTime(Hook):
    """This thread's CPU time in each step, less the model's arithmetic and the optimizer's."""

    def __init__(self) -> None:
        self.steps: list[float] = []
        self._counts, self._since, self._seconds = True, thread_time(), 0.0

    def call(self, counts: bool, function: Callable, *args: Any, **kwargs: Any) -> Any:
        outer = self._switch(counts)
        result = function(*args, **kwargs)
        self._switch(outer)
        return result

    def after_train_iter(self, *_: Any, **__: Any) -> None:
        self._switch(True)
        self.steps.append(self._seconds)
        self._seconds = 0.0

    def _switch(self, counts: bool) -> bool:
        now, before = thread_time(), self._counts
        self._seconds += (now - self._since) * before
        self._counts, self._since = counts, now
        return before


def measure(frames: int, steps: int, prepares: bool) -> list[float]:
    cfg = load_config('hop_llava-1.5-7b_lingoqa')
    cfg.model = shrink(cfg.model)
    cfg.model.encoder.architecture.update(image_size=336, patch_size=14)
    cfg.model.hints.affinity.architecture.update(patch_size=14)
    cfg.model.hints.affinity.image_size, cfg.model.hints.semantic.image_size = 518, (512, 1024)
    cfg.model.llm.max_length = 600 * frames + 1000
    setting, clock = (
        Setting(cfg, torch.device('cpu'), 'fp32', False, frames, 1, 1, 1, 1),
        HostTime(),
    )
    with TemporaryDirectory() as folder, ExitStack() as patches:
        runner = build_runner(
            setting,
            write_hd_table(Path(folder), steps + 1, 1, frames),
            {'batch_size': 1, 'num_workers': 1},
            train_cfg={'max_epochs': 1, 'global_batch_size': 1},
            default_hooks={'checkpoint': None},
        )
        runner.register_hook(clock, 'LOWEST')
        optimizers = [(torch.optim.AdamW, 'step'), (torch.nn.utils, 'clip_grad_norm_')]
        model = [(type(runner.model), 'forward'), (torch.autograd, 'backward'), *optimizers]
        # Without workers that prepare batches, these run inside the model's forward pass.
        host = [(Pictures, 'of'), (Frame.digest, 'func'), (PromptEncoder, '_join')]
        for owner, name in [*model, *host]:
            timed = partial(clock.call, (owner, name) in host, getattr(owner, name))
            patches.enter_context(
                patch.object(owner, name, lambda *a, run=timed, **k: run(*a, **k))
            )
        # This benchmark's own hook leaves the samples alone.
        patches.enter_context(patch('hopmm.engine.loop.has_users_hooks', return_value=False))
        if not prepares:
            patches.enter_context(
                patch.object(PreparingLoader, '__call__', lambda _, each, __: each)
            )
        runner.train()
    return clock.steps[1:]


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--frames', type=int, default=5, help='the number of frames in the sample')
    parser.add_argument(
        '--steps', type=int, default=10, help='the number of timed steps, after one warm-up step'
    )
    args = parser.parse_args()
    for name, prepares in {'workers only decode': False, 'workers prepare the batch': True}.items():
        seconds = measure(args.frames, args.steps, prepares)
        print(f'{name}: {median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})')

"""Times what a training process does outside the model for one sample of new 1080p frames.

The model is the paper's with tiny layers, but its parts get pictures of their true sizes.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import thread_time
from typing import Any
from unittest.mock import patch

import torch

from benchmarking.inputs import FULL_HD, write_noise_table
from benchmarking.setting import Setting
from benchmarking.timing import Stages, Timings, spread, wrapping
from benchmarking.training import build_runner, train
from hopmm.config.loading import load_config
from hopmm.engine.batches import PreparingLoader
from hopmm.models import HoP
from hopmm.models.llms.prompt import PromptEncoder
from hopmm.models.tiny import shrink
from hopmm.structures import Frame
from hopmm.structures.view import Pictures

FRAMES, STEPS = 5, 10
STAGES: Stages = {
    'model': [
        *((HoP, 'forward'), (torch.autograd, 'backward')),
        *((torch.optim.AdamW, 'step'), (torch.nn.utils, 'clip_grad_norm_')),
    ],
    # Without workers that prepare batches, these run inside the model's forward pass.
    'host': [(Pictures, 'of'), (Frame.digest, 'func'), (PromptEncoder, '_join')],
}


def measure() -> list[float]:
    """This thread's CPU time in each step, less the model's arithmetic and the optimizer's."""
    cfg = load_config('hop_llava-1.5-7b_lingoqa', {'precision': 'fp32'})
    cfg.model = shrink(cfg.model)
    cfg.model.encoder.architecture.update(image_size=336, patch_size=14)
    cfg.model.hints.affinity.architecture.update(patch_size=14)
    cfg.model.hints.affinity.image_size, cfg.model.hints.semantic.image_size = 518, (512, 1024)
    cfg.model.llm.max_length = 600 * FRAMES + 1000
    timings, inside = Timings(clock=thread_time), ['host']

    def charge(stage: str, run: Callable[[], Any]) -> Any:
        """Gives each moment to the innermost stage."""
        timings.lap(inside[-1])
        inside.append(stage)
        result = run()
        timings.lap(inside.pop())
        return result

    def end_step() -> None:
        timings.lap('host')
        timings.next_round()

    with TemporaryDirectory() as folder:
        table = write_noise_table(Path(folder), STEPS + 1, 1, FRAMES, FULL_HD)
        runner = build_runner(Setting(cfg), table, 1, batch_size=1, num_workers=1)
        timings.begin()
        with wrapping(STAGES, charge):
            train(runner, end_step)
    return [step['host'] for step in timings.stages[1:-1]]


if __name__ == '__main__':
    ArgumentParser(description=__doc__).parse_args()
    with patch.object(PreparingLoader, '__call__', lambda _, loader, *__: loader):
        print(f'workers only decode: {spread(measure())} s')
    print(f'workers prepare the batch: {spread(measure())} s')

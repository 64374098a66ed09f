"""The GPU report's jobs, in the order that they run. As a program, it runs one of them.

Only that program imports torch, so each job has the whole card.
"""

import json
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from hopmm.errors import first_line
from hopmm.utils.files import write_text
from hopmm.utils.processes import end_with_parent

ROOT = Path(__file__).resolve().parents[3]
Figures = dict[str, Any]
"""A job's results. `skipped` or `failed` says why some are missing, and `log` has the details."""
Note = Callable[..., None]
"""Immediately saves the figures given as keywords, so that they survive a crash or a timeout."""


@dataclass(frozen=True)
class Job:
    """One measurement.

    Args:
        kind: The function of `gpu_measuring` that takes the `arguments`.
        weight: Its part of the time budget, against the other jobs' weights.
        needs: Packages without which it is skipped.
    """

    kind: str
    title: str
    weight: float
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    needs: tuple[str, ...] = ()


def _recipe(config: str, frames: int, weight: float, *needs: str) -> Job:
    return Job('recipe', f'`{config}`', weight, dict(config=config, frames=frames), needs)


_TOOLBOXES = ('mmdet', 'mmseg', 'mmpretrain')
_LLAVA = dict(config='llava-1.5-7b_lingoqa', peer='generate', rounds=5)
_EFFICIENT = dict(config='efficient-hop-as_qwen2-0.5b_lingoqa')

CARD = Job('card', 'The card', 45)  # it also pays for the first, cold imports
DECODING = Job('speed', '7B, no hints, one question', 40, _LLAVA)
COMPILED_DECODING = Job(
    'speed', f'{DECODING.title}, `compile=True`', 150, dict(_LLAVA, compile=True)
)
COMPILED_4_BIT = Job(
    'speed',
    '0.5B in 4 bits, one question, both with `compile=True`',
    120,
    dict(config='qwen2-0.5b_lingoqa', peer='unquantized', compile=True),
    ('torchao',),
)
JOBS = (
    CARD,
    Job('cuda_tests', 'CUDA tests', 60, needs=('pytest', 'hypothesis')),
    DECODING,
    Job(
        'speed',
        'Efficient HoP 0.5B without the Question hint, 5 frames x 5 questions',
        35,
        dict(_EFFICIENT, peer='generate', frames=5, questions=5, batch_size=5),
        _TOOLBOXES,
    ),
    Job(
        'speed',
        'Efficient HoP 0.5B without the Question hint, a training step on 15 questions',
        40,
        dict(_EFFICIENT, peer='Trainer', questions=15, batch_size=5),
        (*_TOOLBOXES, 'accelerate'),
    ),
    Job(
        'speed',
        '0.5B, no hints, a training step on one question',
        30,
        dict(config='qwen2-0.5b_lingoqa', peer='xtuner'),
        ('xtuner',),
    ),
    _recipe('hop_smolvlm-256m_camvid', 1, 35),
    _recipe('lora_qwen3-vl-2b_custom', 8, 40, 'peft'),
    _recipe('hop-lora_qwen3-vl-2b_custom', 8, 50, 'peft'),
    _recipe('hop-qlora_llava-1.5-7b_lingoqa', 5, 60, 'peft', 'bitsandbytes'),
    _recipe('hop_llava-1.5-7b_lingoqa', 5, 20),
    # Last, since compiling takes an unknown time: these get all that the others leave.
    COMPILED_DECODING,
    COMPILED_4_BIT,
)


def main(kind: str, arguments: str, file: str) -> None:
    """Runs a job, and keeps its figures in `file`."""
    figures: Figures = {}

    def note(**more: Any) -> None:
        figures.update(more)
        write_text(Path(file), json.dumps(figures))

    try:
        getattr(import_module('benchmarking.gpu_measuring'), kind)(note, **json.loads(arguments))
    except Exception as error:
        traceback.print_exc()
        if type(error).__name__ == 'OutOfMemoryError':  # by name: torch's import may be the fault
            note(failed='out of GPU memory')
        else:
            note(failed=f'{type(error).__name__}: {first_line(error)[:200]}')


if __name__ == '__main__':
    end_with_parent()
    main(*sys.argv[1:])

"""Print a config's parameters and FLOPs by part, and those of each fusion on its hints.

As in the paper, a FLOP is one multiply-add of a linear or convolutional layer. No weights are read.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarking.true_size import without_weights
from hopmm.analysis.hollow import ProductCounter, build_hollow
from hopmm.cli import run_command
from hopmm.cli.options import add_config_arguments, read_config
from hopmm.errors import UserError, require_positive_int
from hopmm.evaluation.tables import as_columns
from hopmm.models import HoP
from hopmm.models.runtime import MemoryFeatureCache
from hopmm.registry import FUSIONS
from hopmm.structures import Frame, Sample
from hopmm.utils.compat.cpu import keep_freed_memory

_FUSIONS: dict[str, dict[str, Any]] = {
    'Self-cross': {'type': 'SelfCrossAttention'},
    'Parallel': {'type': 'ParallelCrossAttention'},
    'Parallel, to [P, hint]': {'type': 'ParallelCrossAttention', 'attend_to_visual': True},
    'Sequential': {'type': 'SequentialCrossAttention'},
    'Sequential, to [P, hint]': {'type': 'SequentialCrossAttention', 'attend_to_visual': True},
    'Joint': {'type': 'JointCrossAttention'},
}


class Cost(NamedTuple):
    parameters: int
    trainable: int
    weight_macs: int
    """Multiply-adds of linear and convolutional layers: what the paper calls FLOPs."""
    attention_macs: int
    """Multiply-adds between two activations. Causal attention is counted in full."""


class Costs(NamedTuple):
    parts: dict[str, Cost]
    fusions: dict[str, Cost]
    """What each of the paper's fusions would cost on the model's hints."""
    positions: int

    @property
    def visual(self) -> Cost:
        """The total cost of the parts before the adapter."""
        return _total([cost for name, cost in self.parts.items() if name not in ('adapter', 'llm')])

    def __str__(self) -> str:
        totals = {'before the adapter': self.visual, 'all': _total(list(self.parts.values()))}
        tables = [_table('Part', {**self.parts, **totals})]
        tables += [_table('Fusion', self.fusions)] if self.fusions else []
        return '\n\n'.join([*tables, f'The prompt takes {self.positions} positions.'])


@torch.no_grad()
def count_costs(
    model_cfg: Mapping,
    frames: int = 1,
    frame_size: tuple[int, int] = (720, 1280),
    question_tokens: int = 20,
) -> Costs:
    """Counts the cost of one question, up to the answer's first token. No weights are loaded.

    Args:
        model_cfg: The config's `model`.
        frames: The number of frames in the clip.
        frame_size: Each frame's height and width in pixels.
        question_tokens: The question's length in tokens.

    Returns:
        The parameters and multiply-adds of each part. `str()` formats them as tables.
    """
    model = build_hollow(without_weights(model_cfg))
    if not isinstance(model, HoP):
        raise UserError('only a HoP is counted; name the config that uses this head')
    keep_freed_memory()
    model.feature_cache = MemoryFeatureCache()
    counted = {**model.named_parts(), 'llm': model.llm}
    parts = {name: part for name, part in counted.items() if part is not None and name != 'reducer'}
    counter = ProductCounter()
    for name, part in parts.items():
        for method in {'extract', 'forward', 'generate'} & set(dir(part)):
            setattr(part, method, partial(_counted_as, name, counter, getattr(part, method)))

    question = 'a'
    while len(model.llm.tokenize(question)) < question_tokens:
        question += 'a'
    # The frames get different times, since equal frames would be encoded only once.
    clip = [Frame(np.zeros((*frame_size, 3), np.uint8), time, 'front') for time in range(frames)]
    sample = Sample(question, clip, fields=model.example_fields)
    with counter:
        model([sample], mode='predict', max_new_tokens=1)
    costs = {name: _cost(name, part, counter) for name, part in parts.items()}
    with counter:
        visual, tokens = model.compute_tokens([sample])
        positions = len(model.measure(sample, False, {}).ids)

    fusions, widths = {}, {name: model.hints[name].out_width for name in model.fused_hints}
    for name, cfg in _FUSIONS.items() if widths else ():
        injected = {'visual_width': model.encoder.out_width, 'hint_widths': widths, 'num_heads': 1}
        fusion = FUSIONS.build({**cfg, **injected})
        with counter:
            _counted_as(name, counter, fusion, visual, {name: tokens[name] for name in widths})
        fusions[name] = _cost(name, fusion, counter)
    return Costs(costs, fusions, positions)


def _counted_as(name: str, counter: ProductCounter, run: Callable, *args: Any) -> Any:
    counter.part = name
    return run(*args)


def _cost(name: str, part: nn.Module, counter: ProductCounter) -> Cost:
    sizes = [(weight.numel(), weight.requires_grad) for weight in part.parameters()]
    return Cost(
        sum(size for size, _ in sizes),
        sum(size for size, trains in sizes if trains),
        counter.counts[name, 'weights'],
        counter.counts[name, 'attention'],
    )


def _total(costs: list[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _table(title: str, costs: Mapping[str, Cost]) -> str:
    header = [title, 'Parameters (M)', 'Trainable (M)', 'GFLOPs', 'Attention GFLOPs']
    rows = [
        [
            name,
            *(f'{count / 1e6:,.1f}' for count in cost[:2]),
            *(f'{n / 1e9:,.2f}' for n in cost[2:]),
        ]
        for name, cost in costs.items()
    ]
    return as_columns([header, *rows])


def run(args: Namespace) -> str:
    for name, number in [('--frames', args.frames), *(('--shape', side) for side in args.shape)]:
        require_positive_int(name, number)
    return str(count_costs(read_config(args).model, args.frames, args.shape, args.question_tokens))


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument('--frames', type=int, default=1, help='the number of frames in the clip')
    parser.add_argument(
        '--shape',
        type=int,
        nargs=2,
        default=(720, 1280),
        metavar=('H', 'W'),
        help="each frame's height and width",
    )
    parser.add_argument(
        '--question-tokens', type=int, default=20, help="the question's length in tokens"
    )
    parser.set_defaults(run=run, work_dir=None)
    sys.exit(run_command(parser.parse_args()))

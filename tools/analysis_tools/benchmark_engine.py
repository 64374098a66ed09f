"""Compares an export's tokens and time with and without a running vLLM server.

Times are this process's CPU seconds on one thread, so they exclude the server's own work.
"""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable
from random import Random
from statistics import median
from time import process_time
from typing import Any

import torch

from hopmm import HoPInferencer
from hopmm.datasets.toy import Scene, draw_scene

QUESTION = 'Describe the scene in detail.'
STAGES = {'compute_tokens': 'encoder and hints', 'generate': "the engine's route"}


def measure(args: Namespace) -> None:
    local = HoPInferencer(args.model, device='cpu')
    remote = HoPInferencer(args.model, device='cpu', engine_url=args.engine_url)
    local.model.feature_cache = remote.model.feature_cache  # so that a frame is encoded once
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, run: Callable) -> Callable:
        def call(*arguments: Any, **options: Any) -> Any:
            start, result = process_time(), run(*arguments, **options)
            seconds[name].append(process_time() - start)
            return result

        return call

    for owner, name in zip((remote.model, remote.model.llm), STAGES, strict=True):
        setattr(owner, name, timed(name, getattr(owner, name)))
    for ask in (local, remote):  # an answer is then its token ids
        ask.model.llm.detokenize = lambda ids: ' '.join(map(str, ids))

    rng, same, tokens, gap = Random(0), 0, 0, 0.0
    for _ in range(args.rounds):
        clip = [draw_scene(Scene('red', True, 'left'), rng)[0] for _ in range(args.frames)]
        theirs, ours = (ask(clip, QUESTION, args.tokens)[0] for ask in (remote, local))
        same += theirs['answer'] == ours['answer']
        tokens += len(ours['answer'].split())
        gap = max(gap, abs(theirs['log_prob'] - ours['log_prob']))
    print(f'{same} of {args.rounds} answers have the same tokens ({tokens} in all)')
    print(f'Their log-probabilities differ by at most {gap:.1e}')
    for name, title in STAGES.items():
        own = seconds[name]
        print(f'{title}: {median(own):.3f} s ({min(own):.3f} to {max(own):.3f})')
    print(f'Overhead: {median(seconds["generate"]) / median(seconds["compute_tokens"]):.1%}')


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--model', required=True, help='an export')
    parser.add_argument('--engine-url', required=True)
    parser.add_argument('--frames', type=int, default=1)
    parser.add_argument(
        '--tokens', type=int, default=32, help='the maximum length of an answer, in tokens'
    )
    parser.add_argument('--rounds', type=int, default=5)
    torch.set_num_threads(1)
    measure(parser.parse_args())

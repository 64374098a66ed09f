"""Compares an export's tokens and time with and without a running vLLM server.

Times are this process's CPU seconds on one thread, so they exclude the server's own work.
"""

from argparse import ArgumentParser, Namespace
from random import Random
from statistics import median
from time import process_time

import torch

from benchmarking.inputs import SCENE
from benchmarking.timing import Timings, spread
from hopmm import HoPInferencer
from hopmm.datasets.toy import draw_scene

QUESTION, TOKENS = 'Describe the scene in detail.', 32


def measure(args: Namespace) -> None:
    local = HoPInferencer(args.model, device='cpu')
    remote = HoPInferencer(args.model, device='cpu', engine_url=args.engine_url)
    local.model.feature_cache = remote.model.feature_cache  # so that a frame is encoded once
    for ask in (local, remote):  # an answer is then its token ids
        ask.model.llm.detokenize = lambda ids: ' '.join(map(str, ids))
    stages = {
        'Encoder and hints': [(remote.model, 'compute_tokens')],
        "The engine's route": [(remote.model.llm, 'generate')],
    }
    timings, rng, same, tokens, gap = Timings(clock=process_time), Random(0), 0, 0, 0.0
    for _ in range(args.rounds):
        frame = draw_scene(SCENE, rng)[0]
        with timings.watching(stages):
            theirs, ours = (ask(frame, QUESTION, TOKENS)[0] for ask in (remote, local))
        same += theirs['answer'] == ours['answer']
        tokens += len(ours['answer'].split())
        gap = max(gap, abs(theirs['log_prob'] - ours['log_prob']))
    print(f'{same} of {args.rounds} answers have the same tokens ({tokens} in all)')
    print(f'Their log-probabilities differ by at most {gap:.1e}')
    encoding, route = ([each[name] for each in timings.stages] for name in stages)
    print(f"Encoder and hints: {spread(encoding)} s. The engine's route: {spread(route)} s")
    print(f'Overhead: {median(route) / median(encoding):.1%}')


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--model', required=True, help='an export')
    parser.add_argument('--engine-url', required=True)
    parser.add_argument('--rounds', type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    measure(args)

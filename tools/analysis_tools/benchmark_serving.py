"""Starts `hopmm serve` on loopback, and measures its memory and its speed-up on a shared clip.

It needs hopmm's `dev` extra.
"""

import base64
import io
import re
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from statistics import median
from time import perf_counter
from typing import Any

import openai
import psutil

from hopmm.datasets.toy import Scene, draw_scene

CLIENTS = 8
SCENE = Scene('red', True, 'left')
QUESTIONS = [f'{q} (client {n})' for n in range(3) for _, q, _ in SCENE.questions()][:CLIENTS]


def new_clip(rng: Random, frames: int) -> list[dict]:
    """Draws a new random clip, so that requests never share one by accident."""
    parts = []
    for _ in range(frames):
        draw_scene(SCENE, rng)[0].save(png := io.BytesIO(), 'PNG')
        url = f'data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}'
        parts.append({'type': 'image_url', 'image_url': {'url': url}})
    return parts


def measure(args: Namespace, url: str, server: psutil.Process) -> None:
    client, rng = openai.OpenAI(base_url=url, api_key='none', max_retries=0), Random(0)

    def ask(clip: list[dict], question: str) -> None:
        message: Any = {'role': 'user', 'content': [*clip, {'type': 'text', 'text': question}]}
        client.chat.completions.create(model='', messages=[message], max_tokens=args.tokens)

    clip_of = partial(new_clip, rng, args.frames)
    ask(clip_of(), QUESTIONS[0])
    ratios = []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for _ in range(args.rounds):
            shared, *unrelated = (clip_of() for _ in range(CLIENTS + 1))
            start = perf_counter()
            list(map(ask, unrelated, QUESTIONS))
            middle = perf_counter()
            list(clients.map(partial(ask, shared), QUESTIONS))
            apart, together = middle - start, perf_counter() - middle
            ratios.append(apart / together)
            print(f'One by one: {apart:.1f} s. Together, on one clip: {together:.1f} s', flush=True)
        if ratios:
            print(
                f'Throughput: {median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})'
            )
        for done in range(CLIENTS, args.requests + 1, CLIENTS):
            list(clients.map(partial(ask, clip_of()), QUESTIONS))
            if done % (args.requests // 5) < CLIENTS:
                print(f'{done} requests: {server.memory_info().rss / 1e6:.0f} MB', flush=True)


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--model', default='hop_smolvlm-256m_camvid')
    parser.add_argument('--frames', type=int, default=1)
    parser.add_argument(
        '--tokens', type=int, default=8, help='the maximum length of an answer, in tokens'
    )
    parser.add_argument(
        '--rounds', type=int, default=5, help='the number of rounds that measure throughput'
    )
    parser.add_argument(
        '--requests', type=int, default=1000, help='the number of requests that measure memory'
    )
    parser.add_argument(
        '--cache-gb',
        default='0.1',
        help="the feature cache's size; keep it small, so that it fills early",
    )
    args = parser.parse_args()
    command = ['serve', '--model', args.model, '--port', '0', '--cache-gb', args.cache_gb]
    server = psutil.Popen([sys.executable, '-m', 'hopmm.cli', *command], stderr=subprocess.PIPE)
    try:
        for line in map(bytes.decode, server.stderr):
            if address := re.search(r'http://127\.0\.0\.1:\d+/v1', line):
                measure(args, address[0], server)
                break
            print(line, end='', file=sys.stderr)
    finally:
        server.terminate()

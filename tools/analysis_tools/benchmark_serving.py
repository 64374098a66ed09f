"""Starts `hopmm serve` on loopback, and measures its memory and its speed-up on a shared clip.

It needs hopmm's `serve` and `judge` extras.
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
from time import perf_counter
from typing import Any

import openai

from benchmarking.inputs import SCENE
from benchmarking.processes import HOPMM, host_bytes
from benchmarking.timing import spread
from hopmm.datasets.toy import draw_scene

CLIENTS = 8
CACHE_GB = '0.1'  # small, so that it fills early
QUESTIONS = [f'{q} (client {n})' for n in range(3) for _, q, _ in SCENE.questions()][:CLIENTS]


def new_clip(rng: Random) -> list[dict]:
    """Draws a new random frame, so that requests never share one by accident."""
    draw_scene(SCENE, rng)[0].save(png := io.BytesIO(), 'PNG')
    url = f'data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}'
    return [{'type': 'image_url', 'image_url': {'url': url}}]


def measure(args: Namespace, url: str, pid: int) -> None:
    client, rng = openai.OpenAI(base_url=url, api_key='none', max_retries=0), Random(0)

    def ask(clip: list[dict], question: str) -> None:
        message: Any = {'role': 'user', 'content': [*clip, {'type': 'text', 'text': question}]}
        client.chat.completions.create(model='', messages=[message], max_tokens=args.tokens)

    clip_of = partial(new_clip, rng)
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
            print(f'Throughput: {spread(ratios)} times')
        for done in range(CLIENTS, args.requests + 1, CLIENTS):
            list(clients.map(partial(ask, clip_of()), QUESTIONS))
            if done % (args.requests // 5) < CLIENTS:
                print(f'{done} requests: {host_bytes(pid, "VmRSS") / 1e6:.0f} MB', flush=True)


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--model', default='hop_smolvlm-256m_camvid')
    parser.add_argument('--tokens', type=int, default=8, help='the most tokens in an answer')
    parser.add_argument('--rounds', type=int, default=5, help='rounds that measure throughput')
    parser.add_argument('--requests', type=int, default=1000, help='requests that measure memory')
    args = parser.parse_args()
    command = [*HOPMM, 'serve', '--model', args.model, '--port', '0', '--cache-gb', CACHE_GB]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        for line in server.stderr or ():
            if address := re.search(r'http://127\.0\.0\.1:\d+/v1', line):
                measure(args, address[0], server.pid)
                break
            print(line, end='', file=sys.stderr)
    finally:
        server.terminate()

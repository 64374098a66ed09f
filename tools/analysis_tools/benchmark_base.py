"""Compares the speed of SmolVLM as a `base` and as three parts: five questions, five frames."""

from argparse import ArgumentParser
from random import Random

import numpy as np

from benchmarking.timing import Timings, report
from hopmm import HoPInferencer
from hopmm.config.loading import load_config
from hopmm.datasets.toy import Scene, draw_scene
from hopmm.utils.devices import default_device

QUESTIONS = [
    'What colour is the traffic light ahead, and what should the driver do?',
    'Is there a pedestrian on the road?',
    'Describe what has changed between the first frame and the last.',
    'Is it safe to drive on? Say why.',
    'How many cyclists can you see?',
]
FRAMES, TOKENS = 5, 15


def main(config: str, rounds: int) -> None:
    cfg = load_config(config)
    options = {'model.base': cfg.model.llm.pretrained, 'model.processor.do_image_splitting': False}
    options |= dict.fromkeys(['model.encoder', 'model.adapter', 'model.llm'])
    contestants = {
        'Three parts': HoPInferencer(cfg),
        'base': HoPInferencer(load_config(config, options)),
    }
    results = {name: Timings(default_device()) for name in contestants}
    scene = Scene(light='red', has_car=True, pedestrian_side='left')
    for number in range(rounds + 1):  # the first warms up
        rng = Random(number)  # new frames, which no cache has
        frames = [np.asarray(draw_scene(scene, rng)[0].resize((1280, 720))) for _ in range(FRAMES)]
        for name, ask in contestants.items():
            ask.model.llm.prompts.stop_ids = set()  # so that every answer has as many tokens
            results[name].begin()
            ask(frames, QUESTIONS, max_new_tokens=TOKENS)
            results[name].end()
    print(report(results))


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        'config', nargs='?', default='smolvlm-256m_camvid', help='a config that uses SmolVLM'
    )
    parser.add_argument('--rounds', type=int, default=5)
    args = parser.parse_args()
    main(args.config, args.rounds)

"""Compares the speed of SmolVLM as a `base` and as three parts: five questions, five frames."""

from argparse import ArgumentParser
from functools import partial

from benchmarking.inputs import toy_frames
from benchmarking.timing import report, take_turns
from hopmm import HoPInferencer
from hopmm.config.loading import load_config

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
    contestants = {}
    for name, own in {'Three parts': cfg, 'base': load_config(config, options)}.items():
        ask = HoPInferencer(own)
        ask.model.llm.prompts.stop_ids = set()  # so that every answer has as many tokens
        contestants[name] = partial(ask, questions=QUESTIONS, max_new_tokens=TOKENS)
    print(report(take_turns(contestants, (toy_frames(n, FRAMES) for n in range(rounds + 1)))))


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('config', nargs='?', default='smolvlm-256m_camvid', help='one with SmolVLM')
    parser.add_argument('--rounds', type=int, default=5)
    args = parser.parse_args()
    main(args.config, args.rounds)

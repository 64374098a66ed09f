"""Times one question about one new frame, with a model's own head and without any hint."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from statistics import quantiles
from time import process_time

from benchmarking.timing import spread, take_turns
from hopmm import HoPInferencer
from hopmm.media.images import read_frame

QUESTION, TOKENS = 'Is there a pedestrian on the left?', 3  # `Yes`, `.` and the end


def main(checkpoint: str, frames: list[Path]) -> None:
    contestants = {}
    for name, model in {'Baseline': 'smolvlm-256m_camvid2', 'Head': checkpoint}.items():
        ask = HoPInferencer(model)
        ask.model.feature_cache = None  # a checkpoint may name a folder with these frames' features
        contestants[name] = partial(ask, questions=QUESTION, max_new_tokens=TOKENS)
    results = take_turns(contestants, map(read_frame, frames), process_time)
    plain, head = (timings.seconds for timings in results.values())
    print(f'CPU seconds: {spread(plain)} for the baseline, and {spread(head)} with the head')
    low, middle, high = quantiles(ours / theirs for ours, theirs in zip(head, plain, strict=True))
    print(f'Ratio: {middle:.3f}, with quartiles {low:.3f} and {high:.3f}')


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint', help='of efficient-hop-scene_smolvlm-256m_camvid2')
    parser.add_argument('frames', type=Path, help='a folder of .jpg frames; every 20th is used')
    args = parser.parse_args()
    main(args.checkpoint, sorted(args.frames.glob('*.jpg'))[::20])

"""Times one question about one new frame, with a model's own head and without any hint."""

from argparse import ArgumentParser
from pathlib import Path
from statistics import median, quantiles
from time import process_time

from hopmm import HoPInferencer
from hopmm.media.images import read_frame


def main(checkpoint: str, frames: list[Path]) -> None:
    models = {'Baseline': HoPInferencer('smolvlm-256m_camvid2'), 'Head': HoPInferencer(checkpoint)}
    for ask in models.values():
        ask.model.feature_cache = None  # a checkpoint may name a folder with these frames' features
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for frame in map(read_frame, frames):
        for name, ask in models.items():
            start = process_time()
            ask(
                frame, 'Is there a pedestrian on the left?', max_new_tokens=3
            )  # `Yes`, `.`, the end
            seconds[name].append(process_time() - start)
    for name, own in seconds.items():
        print(f'{name}: {median(own[1:]):.3f} CPU s')  # the first frame warms up
    ratios = [head / plain for plain, head in zip(*seconds.values(), strict=True)][1:]
    low, middle, high = quantiles(ratios)
    print(f'Ratio: {middle:.3f}, with quartiles {low:.3f} and {high:.3f}')


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint', help='of efficient-hop-scene_smolvlm-256m_camvid2')
    parser.add_argument('frames', type=Path, help='a folder of .jpg frames; every 20th is used')
    args = parser.parse_args()
    main(args.checkpoint, sorted(args.frames.glob('*.jpg'))[::20])

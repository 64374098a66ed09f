"""Times `hopmm label` against transformers, or measures its memory as the footage grows."""

from argparse import ArgumentParser
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from mmengine.config import Config

from benchmarking.inputs import smooth_noise
from benchmarking.peers import Peer
from benchmarking.processes import HOPMM, peaks_of
from benchmarking.setting import Setting
from benchmarking.timing import now, spread
from hopmm.config.loading import load_config
from hopmm.errors import import_extra
from hopmm.labelling.inputs import Question, find_files
from hopmm.labelling.job import Author, Settings, open_job
from hopmm.labelling.plan import Windows
from hopmm.media import Footage
from hopmm.media.video import read_video
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from hopmm.utils.compat.cpu import keep_freed_memory

QUESTIONS = [
    'Is a cyclist cutting in?',
    'Is there a pedestrian on the road?',
    'Is the traffic light red?',
    'Is it raining?',
    'Is the car ahead braking?',
]
CHOICES = ('Yes.', 'No.')
CUTTINGS = {'hopmm label': Windows(4, 4), 'hopmm label --window 5 --stride 2': Windows(5, 2)}
FLEETS = [(100, 4), (1000, 4), (1, 60), (1, 3600)]  # videos, and each one's seconds


def write_video(path: Path, seconds: int, size: tuple[int, int], rate: int, seed: int = 0) -> Path:
    """Writes H.264 video of drifting smooth noise. No two frames are equal, so no cache is hit."""
    av, pixels = import_extra('av', 'video', 'writing a video'), smooth_noise(size, 20, seed)
    with av.open(str(path), 'w') as container:
        options = dict(rate=rate, width=size[0], height=size[1], pix_fmt='yuv420p')
        stream = container.add_stream('libx264', options={'preset': 'ultrafast'}, **options)
        for number in range(seconds * rate):
            moved = np.roll(pixels, divmod(number, size[0]), axis=(0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(moved, format='rgb24')))
        container.mux(stream.encode())
    return path


@torch.no_grad()
def seconds_a_window(setting: Setting, video: Path) -> dict[str, list[float]]:
    """Times hopmm against transformers' `generate` on each window's questions as a batch.

    In each round hopmm labels the whole video, from the file to the CSV. The peer's windows all
    cost the same, so it gets one, already decoded.
    """
    setting.check_for_a_peer()
    model, numbers = setting.build(), count()
    peer = Peer(setting, model, setting.dtype)

    def time_the_peer(questions: list[str]) -> float:
        frames, start = read_video(Footage(video=str(video), end=4), model.video), now()
        peer.generate([Sample(text, frames) for text in questions])
        return now() - start

    def time_hopmm(cutting: Windows) -> float:
        out, start = video.with_name(f'{next(numbers)}.csv'), now()
        asked = [Question(text, CHOICES) for text in QUESTIONS]
        inputs = find_files([str(video)], asked, str(out.parent.resolve()))
        with open_job(inputs, Settings(out, cutting, batch_size=16, workers=2)) as job:
            windows = job.run(model, Author('the model', '', {}), setting.tokens).rows / len(
                QUESTIONS
            )
        return (now() - start) / windows

    time_the_peer(QUESTIONS[:1])  # to warm up
    time_hopmm(Windows(4, 3600))
    seconds: dict[str, list[float]] = {name: [] for name in ['transformers', *CUTTINGS]}
    for _ in range(setting.rounds):
        for name, cutting in CUTTINGS.items():
            seconds[name].append(time_hopmm(cutting))
        seconds['transformers'].append(time_the_peer(QUESTIONS))
    return seconds


def measure_speed(cfg: Config, folder: Path, rounds: int) -> None:
    keep_freed_memory()  # for both sides
    video = write_video(folder / 'drive.mp4', 25, (1280, 720), rate=30)
    seconds = seconds_a_window(Setting(cfg, tokens=3, rounds=rounds), video)
    for name, own in seconds.items():
        speed = median(seconds['transformers']) / median(own)
        print(f'{name}: {spread(own)} s a window, {speed:.2f}x')


def measure_memory(cfg: Config, folder: Path) -> None:
    """Measures peak memory with the config's tiny model. Linux only."""
    Config(dict(model=shrink(cfg.model))).dump(str(folder / 'tiny.py'))
    for videos, seconds in FLEETS:
        (fleet := folder / f'{videos}x{seconds}').mkdir()
        for number in range(videos):
            write_video(fleet / f'{number}.mp4', seconds, (320, 180), rate=5, seed=number)
        command = [*HOPMM, 'label', fleet, '--choices', *CHOICES, *(f'-q={q}' for q in QUESTIONS)]
        command += ['--model', folder / 'tiny.py', '--out', fleet / 'labels.csv']
        main, *workers = (peak / 1e6 for peak in peaks_of(command))
        print(f'{videos} x {seconds} s: {main:.0f} MB, and {max(workers):.0f} MB in a worker')


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('config', nargs='?', default='smolvlm-256m_camvid')
    parser.add_argument('--memory', action='store_true', help='measure memory instead of speed')
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument('--precision', default='auto', choices=['auto', 'bf16', 'fp32'])
    args = parser.parse_args()
    cfg = load_config(args.config, {'precision': args.precision})
    with TemporaryDirectory() as scratch:
        if args.memory:
            measure_memory(cfg, Path(scratch))
        else:
            measure_speed(cfg, Path(scratch), args.rounds)

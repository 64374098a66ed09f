"""`hopmm label` against transformers' `generate` on each window's questions as a batch."""

from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarking.peers import Peer
from benchmarking.setting import Setting
from benchmarking.timing import Timings
from hopmm.labelling.job import Settings, open_job
from hopmm.labelling.questions import Question
from hopmm.labelling.recordings import find_files
from hopmm.labelling.windows import Windows
from hopmm.media import Footage
from hopmm.media.video import read_video
from hopmm.structures import Sample
from hopmm.utils.extras import import_extra

QUESTIONS = [
    'Is a cyclist cutting in?',
    'Is there a pedestrian on the road?',
    'Is the traffic light red?',
    'Is it raining?',
    'Is the car ahead braking?',
]
CHOICES = ('Yes.', 'No.')
CUTTINGS = {'hopmm label': Windows(4, 4), 'hopmm label --window 5 --stride 2': Windows(5, 2)}


def write_noise_video(
    path: Path, seconds: int, size: tuple[int, int], rate: int, seed: int = 0
) -> Path:
    """Writes H.264 video of drifting smooth noise. No two frames are equal, so no cache is hit."""
    av = import_extra('av', 'video', 'writing a video')
    rng, (width, height) = np.random.default_rng(seed), size
    noise = rng.integers(0, 256, (height // 20, width // 20, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(noise).resize(size))
    with av.open(str(path), 'w') as container:
        options = dict(rate=rate, width=width, height=height, pix_fmt='yuv420p')
        stream = container.add_stream('libx264', options={'preset': 'ultrafast'}, **options)
        for number in range(seconds * rate):
            moved = np.roll(pixels, divmod(number, width), axis=(0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(moved, format='rgb24')))
        container.mux(stream.encode())
    return path


@torch.no_grad()
def against_transformers(setting: Setting, video: Path) -> dict[str, Timings]:
    """Seconds a window, with both models loaded.

    In each round hopmm labels the whole video, from the file to the CSV. The peer's windows all
    cost the same, so it gets one, already decoded.
    """
    model = setting.build()
    peer, numbers = Peer(setting, model, setting.dtype), count()
    peer.model.eval()
    results = {name: Timings(setting.device) for name in ['transformers', *CUTTINGS]}

    def time_the_peer(questions: list[str]) -> None:
        frames = read_video(Footage(video=str(video), end=4), model.video)
        results['transformers'].begin()
        inputs = peer.inputs_on_device([Sample(text, frames) for text in questions])
        peer.model.generate(
            **inputs, max_new_tokens=setting.tokens, do_sample=False, pad_token_id=0
        )
        results['transformers'].end()

    def time_hopmm(name: str, cutting: Windows) -> None:
        out = video.with_name(f'{next(numbers)}.csv')
        results[name].begin()
        asked = [Question(text, CHOICES) for text in QUESTIONS]
        inputs = find_files([str(video)], asked, str(out.parent.resolve()))
        with open_job(inputs, Settings(out, None, cutting, batch_size=16, workers=2)) as job:
            windows = job.run(model, 'the model', '', setting.tokens).rows / len(QUESTIONS)
        results[name].end()
        results[name].rounds[-1] /= windows

    time_the_peer(QUESTIONS[:1])  # the first round warms up, and does not count
    for name in CUTTINGS:
        time_hopmm(name, Windows(4, 3600))
    for _ in range(setting.rounds):
        for name, cutting in CUTTINGS.items():
            time_hopmm(name, cutting)
        time_the_peer(QUESTIONS)
    return results

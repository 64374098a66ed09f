"""Made-up frames, sentences and tables."""

import json
from collections.abc import Iterable
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from hopmm.datasets.toy import Scene, draw_scene

SCENE = Scene('red', True, 'left')
FULL_HD = 1920, 1080
QUESTION, ANSWER = 'Is it safe to go?', 'No, wait at the line.'  # a random LLM has byte tokens
_WORDS = ['the', 'car', 'is', 'slowing', 'because', 'a', 'pedestrian', 'crosses', 'left', 'lane']


def toy_frames(seed: int, count: int) -> list[np.ndarray]:
    """Toy scenes of 1280 x 720. Those of a new seed are in no cache."""
    rng = Random(seed)
    return [np.asarray(draw_scene(SCENE, rng)[0].resize((1280, 720))) for _ in range(count)]


def smooth_noise(size: tuple[int, int], grain: int, seed: int = 0) -> np.ndarray:
    """A picture that compresses like a photograph. Flat toy scenes would decode too fast."""
    shape = size[1] // grain, size[0] // grain, 3
    noise = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return np.asarray(Image.fromarray(noise).resize(size))


def sentence(rng: Random, words: int) -> str:
    return ' '.join(rng.choices(_WORDS, k=words))


def write_rows(path: Path, rows: Iterable[dict]) -> Path:
    path.write_text(''.join(json.dumps(row) + '\n' for row in rows))
    return path


def write_noise_table(
    folder: Path, steps: int, samples: int, frames: int, size: tuple[int, int]
) -> Path:
    """Writes JPEG clips. Each step reuses the files with new times, to miss the feature cache."""
    pixels = smooth_noise(size, grain=8)
    names = [f'{number}.jpg' for number in range(samples * frames)]
    for shift, name in enumerate(names):
        Image.fromarray(np.roll(pixels, shift, axis=0)).save(folder / name)
    rows = (
        dict(images=clip, times=[*range(step, step + frames)], question=QUESTION, answer=ANSWER)
        for step in range(steps)
        for clip in np.reshape(names, (samples, frames)).tolist()
    )
    return write_rows(folder / 'table.jsonl', rows)

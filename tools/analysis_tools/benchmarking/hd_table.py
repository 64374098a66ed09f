"""A table of made-up 1080p clips, for timing training with real decoding and resizing."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 1920, 1080
QUESTION, ANSWER = 'Is it safe to go?', 'No, wait at the line.'  # a random LLM has byte tokens


def write_hd_table(folder: Path, steps: int, samples: int, frames: int) -> Path:
    """Writes the table. Each step reuses the files with new times, to miss the feature cache."""
    # Smooth noise makes a JPEG as large as a photograph; flat toy scenes would decode too fast.
    noise = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(noise).resize((WIDTH, HEIGHT)))
    names = [f'{number}.jpg' for number in range(samples * frames)]
    for shift, name in enumerate(names):
        Image.fromarray(np.roll(pixels, shift, axis=0)).save(folder / name)
    rows = (
        dict(
            images=names[start : start + frames],
            times=list(range(step, step + frames)),
            question=QUESTION,
            answer=ANSWER,
        )
        for step in range(steps)
        for start in range(0, len(names), frames)
    )
    table = folder / 'table.jsonl'
    table.write_text('\n'.join(map(json.dumps, rows)))
    return table

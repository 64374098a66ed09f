"""Times `hopmm data generate` on a made-up COCO file, beside only parsing that file."""

import json
import os
import random
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

CLASSES = ['car', 'truck', 'bus', 'pedestrian', 'bicycle', 'traffic light', 'traffic sign', 'cone']


def write_coco(folder: Path, frames: int) -> Path:
    """Drives of 1,000 frames, with ten boxes a frame."""
    draw, boxes = random.Random(0), list[dict]()
    names = [f'drive{number // 1000}_{number:06}.png' for number in range(frames)]
    for number, name in enumerate(names):
        if number % 1000:
            os.link(folder / names[number - number % 1000], folder / name)
        else:
            Image.new('1', (1280, 720)).save(folder / name)
        for category in draw.choices(range(len(CLASSES)), k=10):
            side = draw.randrange(15, 200)
            box = [draw.randrange(1080), 360 - side // 5, side, side]
            boxes.append(dict(id=len(boxes), image_id=number, category_id=category, bbox=box))
    document = dict(
        images=[dict(id=number, file_name=name) for number, name in enumerate(names)],
        annotations=boxes,
        categories=[dict(id=number, name=name) for number, name in enumerate(CLASSES)],
    )
    (path := folder / 'coco.json').write_text(json.dumps(document))
    return path


def measure(name: str, *arguments: str | Path) -> None:
    process = os.posix_spawn(sys.executable, (sys.executable, *arguments), os.environ)
    _, status, used = os.wait4(process, 0)
    if status:
        sys.exit(f'{name} failed')
    print(f'{name}: {used.ru_utime + used.ru_stime:.1f} CPU s, {used.ru_maxrss / 1e6:.2f} GB')


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--frames', type=int, default=100_000)
    frames = parser.parse_args().frames
    with TemporaryDirectory() as folder:
        coco = write_coco(Path(folder), frames)
        measure('json.load', '-c', 'import json, sys; json.load(open(sys.argv[1]))', coco)
        out = Path(folder, 'qa.jsonl')
        measure('generate', '-m', 'hopmm.cli', 'data', 'generate', coco, '--out', out)

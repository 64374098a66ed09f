"""Drawn road scenes with known answers and label maps, for trying things without real data."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from hopmm.utils.files import atomic_path, write_text

CLASSES = ('sky', 'grass', 'road', 'pole', 'traffic light', 'car', 'pedestrian')
"""A label map holds an index into these for each pixel."""

_WIDTH, _HEIGHT, _HORIZON = 320, 240, 110
_LAMPS = {'red': (245, 30, 30), 'green': (30, 240, 80)}
_PAINTS = [(30, 60, 220), (240, 200, 30), (245, 245, 245)]

_Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Scene:
    light: str
    has_car: bool
    pedestrian_side: str

    def questions(self) -> list[tuple[str, str, str]]:
        """Returns `(tag, question, answer)` for each question about the scene."""
        side = f'{self.pedestrian_side.capitalize()}.'
        return [
            ('light', 'What colour is the traffic light?', f'{self.light.capitalize()}.'),
            ('car', 'Is there a car ahead?', 'Yes.' if self.has_car else 'No.'),
            ('pedestrian', 'On which side is the pedestrian?', side),
        ]


_SCENES = [
    Scene(light, has_car, side)
    for light in _LAMPS
    for has_car in (True, False)
    for side in ('left', 'right')
]


def write_toy_table(folder: Path, split: str, scenes: int, seed: int = 0) -> Path:
    """Draws `images/SPLIT/*.png` and `labels/SPLIT/*.png`, and returns the table `SPLIT.jsonl`.

    Each run of eight scenes holds every kind once, so guessing scores 50%.
    """
    rng = random.Random(f'{split}{seed}')
    rows = []
    for index in range(scenes):
        scene, name = _SCENES[index % len(_SCENES)], f'{split}-{index:04d}'
        for kind, picture in zip(('images', 'labels'), draw_scene(scene, rng), strict=True):
            with atomic_path(folder / kind / split / f'{name}.png') as draft:
                picture.save(draft, format='PNG')
        images = [f'images/{split}/{name}.png']
        rows += [
            dict(id=f'{name}-{tag}', clip=name, images=images, question=q, answer=a, tag=tag)
            for tag, q, a in scene.questions()
        ]
    table = folder / f'{split}.jsonl'
    write_text(table, ''.join(json.dumps(row) + '\n' for row in rows))
    return table


def draw_scene(scene: Scene, rng: random.Random) -> tuple[Image.Image, Image.Image]:
    """Draws the picture and its label map. `rng` varies the positions and the shades."""
    picture, labels = Image.new('RGB', (_WIDTH, _HEIGHT)), Image.new('L', (_WIDTH, _HEIGHT))

    def paint(label: str, colour: _Colour, shape: str, *points: int) -> None:
        shade = tuple(max(0, min(255, channel + rng.randint(-10, 10))) for channel in colour)
        getattr(ImageDraw.Draw(picture), shape)(points, fill=shade)
        getattr(ImageDraw.Draw(labels), shape)(points, fill=CLASSES.index(label))

    paint('sky', (150, 195, 235), 'rectangle', 0, 0, _WIDTH, _HORIZON)
    paint('grass', (110, 150, 95), 'rectangle', 0, _HORIZON, _WIDTH, _HEIGHT)
    paint('road', (90, 90, 95), 'polygon', 145, _HORIZON, 175, _HORIZON, 270, _HEIGHT, 50, _HEIGHT)
    for y in (118, 148, 190):
        paint('road', (235, 235, 235), 'rectangle', 159, y, 161, y + (y - 90) // 4)

    x = rng.randint(208, 224)
    paint('pole', (60, 60, 60), 'rectangle', x - 2, 80, x + 2, 140)
    paint('traffic light', (25, 25, 25), 'rectangle', x - 19, 10, x + 19, 84)
    for y, (name, colour) in zip((30, 64), _LAMPS.items(), strict=True):
        glow = colour if name == scene.light else (55, 55, 55)
        paint('traffic light', glow, 'ellipse', x - 15, y - 15, x + 15, y + 15)

    if scene.has_car:
        x, y, body = rng.randint(150, 170), rng.randint(170, 185), rng.choice(_PAINTS)
        paint('car', body, 'polygon', x - 24, y - 26, x + 24, y - 26, x + 34, y, x - 34, y)
        paint('car', (40, 55, 70), 'polygon', x - 20, y - 21, x + 20, y - 21, x + 27, y, x - 27, y)
        paint('car', body, 'rectangle', x - 40, y, x + 40, y + 26)
        for side in (x - 30, x + 30):
            paint('car', (15, 15, 15), 'rectangle', side - 7, y + 26, side + 7, y + 37)
            paint('car', (150, 30, 30), 'rectangle', side - 6, y + 5, side + 6, y + 11)

    x, y = rng.randint(22, 42), rng.randint(115, 130)
    x = x if scene.pedestrian_side == 'left' else _WIDTH - x
    paint('pedestrian', (230, 185, 150), 'ellipse', x - 9, y - 19, x + 9, y)
    paint('pedestrian', (150, 40, 170), 'rectangle', x - 11, y, x + 11, y + 36)
    for side in (-1, 1):
        arm, leg = x + 15 * side, x + 6 * side
        paint('pedestrian', (150, 40, 170), 'rectangle', arm - 3, y + 2, arm + 3, y + 32)
        paint('pedestrian', (30, 35, 70), 'rectangle', leg - 4, y + 36, leg + 4, y + 68)
    return picture, labels

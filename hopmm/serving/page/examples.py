"""Toy scenes to click, for a visitor who has no frames at hand."""

import io
import random
from typing import NamedTuple

import numpy as np

from hopmm.datasets.toy import Scene, draw_scene
from hopmm.serving.page.state import Thumbnail
from hopmm.structures import Frame


class Example(NamedTuple):
    png: bytes
    thumbnail: Thumbnail
    question: str
    choices: str


def toy_examples() -> list[Example]:
    return [
        _example(Scene('red', True, 'left'), 'What colour is the traffic light?', 'Red.; Green.'),
        _example(Scene('green', False, 'right'), 'Is there a car ahead?', 'Yes.; No.'),
        _example(Scene('green', True, 'left'), 'On which side is the pedestrian?', ''),
    ]


def _example(scene: Scene, question: str, choices: str) -> Example:
    picture, png = draw_scene(scene, random.Random(0))[0], io.BytesIO()
    picture.save(png, 'PNG')
    thumbnail = Thumbnail.of(Frame(np.asarray(picture)), 'toy-scene.png')
    return Example(png.getvalue(), thumbnail, question, choices)

import numpy as np
import pytest
import torch
from PIL import Image

from hopmm.structures import Clip, Context, Frame, View
from hopmm.testing import check_hint
from projects.motion_hint import MotionHint


def test_it_keeps_the_contract():
    check_hint(dict(type='MotionHint'))


def texture(seed, side):
    coarse = np.random.default_rng(seed).integers(0, 256, (side // 8, side // 8, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))


def test_it_finds_what_moved_and_how_fast_in_each_camera_alone():
    def scene(left):
        pixels = texture(0, 256)
        pixels[112:208, left : left + 96] = texture(1, 96)
        return pixels

    frames = [Frame(scene(40), 0, 'front'), Frame(texture(2, 256), 0, 'back')]
    frames.append(Frame(scene(48), 0.5, 'front'))
    clips = [Clip(frames, position) for position in range(3)]
    context = Context(View('stretch', 64, 8), torch.device('cpu'), {'clips': clips})
    hint = MotionHint(cells=4)
    features = hint.extract(context)
    right, down, speed = features['motion'][2].unflatten(0, (4, 4)).unbind(-1)
    assert right[2, 1] == pytest.approx(100 * 8 / 256 / 0.5, rel=0.1) and abs(down[2, 1]) < 0.5
    assert speed[0].max() < 0.5 and speed[:, 3].max() < 0.5
    assert hint(features, context).mask.sum(dim=1).tolist() == [0, 0, 16]

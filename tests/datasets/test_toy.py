import numpy as np
from PIL import Image

from hopmm.datasets import QADataset
from hopmm.datasets.toy import CLASSES, write_toy_table


def test_the_answers_follow_from_the_pictures_and_label_maps(tmp_path):
    dataset = QADataset(write_toy_table(tmp_path, 'train', scenes=16))
    assert len(dataset) == 48
    for sample in dataset:
        labels = np.asarray(Image.open(tmp_path / 'labels' / 'train' / f'{sample.clip}.png'))
        red, green, _ = sample.frames[0].pixels[labels == CLASSES.index('traffic light')].mean(0)
        columns = np.nonzero(labels == CLASSES.index('pedestrian'))[1]
        expected = {
            'light': 'Red.' if red > green else 'Green.',
            'car': 'Yes.' if CLASSES.index('car') in labels else 'No.',
            'pedestrian': 'Left.' if columns.mean() < labels.shape[1] / 2 else 'Right.',
        }
        assert sample.references == [expected[sample.tag]]

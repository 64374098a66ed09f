import numpy as np
import pytest
import torch
from PIL import Image

from hopmm.datasets import QADataset
from hopmm.structures import Context, View
from hopmm.testing import check_hint
from projects.controls import LoadLabelAreas, NoiseHint, NoiseWords, OracleHint, OracleWords


@pytest.mark.parametrize('hint', [NoiseHint, NoiseWords, OracleHint, OracleWords])
def test_each_keeps_the_contract(hint):
    check_hint(dict(type=hint), [dict(label_areas=[n % k for n in range(22)]) for k in (2, 3)])


def test_the_oracle_tells_each_class_on_each_side(tmp_path):
    labels = np.full((8, 12), 11, np.uint8)
    labels[0, 5], labels[:2, 6:9] = 8, 9  # a car on the left, a pedestrian on the right
    for name, pixels in {'test/a.jpg': labels, 'testannot/a.png': labels}.items():
        (tmp_path / name).parent.mkdir()
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / 'qa.csv').write_text('images,question,answer\ntest/a.jpg,Car?,Yes.')
    sample = QADataset(tmp_path / 'qa.csv', [dict(type='hopmm.LoadFrames'), LoadLabelAreas()])[0]
    hint = OracleHint()
    context = Context(View('pad', 32, 8), torch.device('cpu'), {'fields': [sample.fields, {}]})
    tokens = hint({}, context)
    assert (tokens.values[0] == hint.tokens).all(dim=1).nonzero().flatten().tolist() == [8, 11 + 9]
    assert tokens.mask[0].all() and not tokens.mask[1].any()
    told = OracleWords(text_width=8).describe({}, context)
    assert told == [' car on the left, pedestrian on the right.', ' nothing.']

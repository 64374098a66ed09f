from pathlib import Path

import numpy as np
import torch

from hopmm import HoPInferencer
from hopmm.cli import main
from hopmm.datasets.toy import write_toy_table
from hopmm.structures import Frame, Sample
from hopmm.testing import check_hint
from projects.example_hint import ColourHint

CONFIG = Path(__file__).parent / 'configs' / 'hop-colour_smolvlm-256m_camvid.py'


def test_it_keeps_the_contract():
    check_hint(dict(type=ColourHint))


def test_trains_from_its_config_and_sees_a_small_red_lamp(tmp_path):
    table = write_toy_table(tmp_path, 'train', scenes=4)
    options = ['--cfg-options', f'train_dataloader.dataset.ann_file={table}']
    run = ['train', str(CONFIG), '--tiny', '--no-validate', '--work-dir', str(tmp_path / 'run')]
    assert main([*run, *options]) == 0

    model = HoPInferencer(tmp_path / 'run').model
    grey = np.full((64, 64, 3), 128, np.uint8)
    lamp = grey.copy()
    lamp[20:24, 52:56] = (255, 0, 0)  # in the second row's last cell
    with torch.no_grad():
        _, hints = model.compute_tokens([Sample('Stop?', [Frame(grey), Frame(lamp)])])
    without, with_lamp = hints['colour'].values
    assert ((without - with_lamp).abs().amax(dim=1) > 1e-4).nonzero().tolist() == [[7]]

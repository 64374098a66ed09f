from pathlib import Path

import numpy as np
import pytest
import torch

from hopmm import HoPInferencer, UserError
from hopmm.cli import main
from hopmm.datasets.toy import write_toy_table
from hopmm.structures import Frame, Sample
from hopmm.testing import check_hint
from projects.ego_state_hint import EgoStateHint

CONFIG = Path(__file__).parent / 'configs' / 'hop-ego_smolvlm-256m_camvid.py'


def test_it_keeps_the_contract():
    fields = [dict(speed=12, steering='-4.5'), dict(speed=0, steering='')]
    check_hint(dict(type=EgoStateHint, scales=dict(speed=30, steering=450)), fields)


def test_it_trains_on_a_tables_columns(tmp_path):
    write_toy_table(tmp_path, 'toy', scenes=1)
    table = tmp_path / 'ego.csv'
    rows = (f'images/toy/toy-0000.png,Moving?,{rest}' for rest in ('No.,0,', 'Yes.,8.5,-20'))
    table.write_text('\n'.join(['images,question,answer,speed,steering', *rows]))
    options = ['--cfg-options', f'train_dataloader.dataset.ann_file={table}']
    run = ['train', str(CONFIG), '--tiny', '--no-validate', '--work-dir', str(tmp_path / 'run')]
    assert main([*run, *options]) == 0
    model = HoPInferencer(tmp_path / 'run').model

    @torch.no_grad()
    def tokens(**fields):
        clip = [Frame(np.zeros((32, 32, 3), np.uint8))] * 2
        return model.compute_tokens([Sample('Moving?', clip, fields=fields)])[1]['ego']

    rising, steady = tokens(speed='[3, 9]', steering=''), tokens(speed=3, steering=0)
    assert rising.mask.tolist() == [[True, False]] * 2 and steady.mask.all()
    assert (rising.values[:, 0] == steady.values[:, 0]).all(dim=1).tolist() == [True, False]
    with pytest.warns(match='is given, so EgoStateHint masks it'):
        assert not tokens().mask.any()
    for fields, message in [
        (dict(Speed=3, steering=0), 'needs the column "speed".*the row has Speed, steering'),
        (dict(speed='3 km/h', steering=0), '"speed" must be a number'),
        (dict(speed=[1, 2, 3], steering=0), '3 values for 2 frames'),
    ]:
        with pytest.raises(UserError, match=message):
            tokens(**fields)

import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from hopmm import UserError
from hopmm.apis import runs
from hopmm.apis.caching import fill_cache
from hopmm.errors import HopmmWarning
from hopmm.models import DETRSemantic, DINOv2Affinity, SigLIPEncoder
from tests.helpers import logged, tiny_config


@pytest.fixture
def extracted(monkeypatch):
    """How many real frames each part has run on."""
    counts = Counter()
    for kind in (SigLIPEncoder, DINOv2Affinity, DETRSemantic):

        def extract(self, context, run=kind.extract):
            counts[type(self).__name__] += sum(f.pixels.any() for f in context.frames)
            return run(self, context)

        monkeypatch.setattr(kind, 'extract', extract)
    return counts


@pytest.fixture
def configure(toy_table, tmp_path):
    def configure(name='cache', **options):
        settings = {'feature_cache.folder': str(tmp_path / 'features'), 'val_cfg': None}
        cfg = tiny_config(toy_table, tmp_path / name, settings)
        cfg.merge_from_dict(options)
        return cfg

    return configure


def test_training_from_the_cache_is_the_same_and_runs_only_the_spot_checks(
    configure, extracted, tmp_path
):
    fill_cache(configure())
    assert len(list(tmp_path.glob('features/v1/*/*/*'))) == 3 * 4
    extracted.clear()
    runs.train(configure('cached'))
    assert set(extracted.values()) == {1}
    runs.train(configure('plain', **{'feature_cache.folder': None}))
    assert logged(tmp_path / 'cached') == logged(tmp_path / 'plain')


@pytest.mark.parametrize(
    ('change', 'recomputed'),
    [
        ({'model.hints.semantic.top_k': 3}, {'DETRSemantic'}),
        ({'model.encoder.view': 'pad'}, {'SigLIPEncoder', 'DINOv2Affinity', 'DETRSemantic'}),
        ({'randomness.seed': 1}, {'SigLIPEncoder', 'DINOv2Affinity', 'DETRSemantic'}),  # weights
        ({'precision': 'bf16'}, {'SigLIPEncoder', 'DINOv2Affinity', 'DETRSemantic'}),
        ({'model.fusion.balance': True}, set()),
    ],
)
def test_a_change_recomputes_what_it_touches(configure, extracted, change, recomputed):
    fill_cache(configure(), ['test'])
    extracted.clear()
    fill_cache(configure(**change), ['test'])
    assert {name for name, count in extracted.items() if count >= 4} == recomputed


def test_other_code_has_another_folder(configure, tmp_path, monkeypatch):
    fill_cache(configure(), ['test'])
    monkeypatch.setattr('inspect.getsource', lambda _: 'edited')
    fill_cache(configure(), ['test'])
    assert len(list(tmp_path.glob('features/v1/*'))) == 6


def test_a_cut_run_goes_on_and_a_spot_check_finds_wrong_features(configure, tmp_path):
    fill_cache(configure(), ['test'])
    files = sorted(tmp_path.glob('features/v1/SigLIP*/*/*'))
    contents = [file.read_bytes() for file in files]
    files[0].unlink()
    files[1].write_bytes(contents[1][:100])
    with pytest.warns(HopmmWarning, match='is damaged'):
        fill_cache(configure(), ['test'])
    assert [file.read_bytes() for file in files] == contents

    for file in files:
        save_file({'patches': torch.flip(load_file(file)['patches'], [0])}, tmp_path / 'flipped')
        (tmp_path / 'flipped').replace(file)
    with pytest.raises(UserError, match='holds other features than SigLIPEncoder now gives'):
        runs.test(configure('test'), pretrained=True)


def test_a_disk_too_small_is_refused_first(configure, extracted, monkeypatch):
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r'the features of 4 clips need .* GB more'):
        fill_cache(configure(), ['train'])
    assert set(extracted.values()) == {1}

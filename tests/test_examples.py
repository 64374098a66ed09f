"""Runs the examples in the docstrings, in a folder with toy files and a tiny trained model."""

import doctest
import shutil
from importlib import import_module

import pytest

from hopmm.config.loading import load_config
from hopmm.datasets.toy import write_toy_table
from hopmm.models.checkpoints.folder import save_checkpoint
from hopmm.models.tiny import shrink
from tests.helpers import HOP, ROOT, build
from tests.layouts import write_video

MODULES = [
    '.'.join(path.relative_to(ROOT).with_suffix('').parts).removesuffix('.__init__')
    for path in sorted(ROOT.glob('hopmm/**/*.py'))
    if '>>> ' in path.read_text()
]


@pytest.fixture(scope='module')
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp('examples')
    for split in ('train', 'test'):
        write_toy_table(folder, split, scenes=2)
    shutil.copy(folder / 'images/test/test-0000.png', folder / 'frame.png')
    write_video(folder / 'videos/drive.mp4', frames=20)
    model = shrink(load_config(HOP).to_dict()['model']) | {'max_new_tokens': 2}
    save_checkpoint(folder / 'work_dirs/hop', build(model), {'config': {'model': model}})
    return folder


@pytest.mark.parametrize('name', MODULES)
def test_a_modules_examples_run(name, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / 'desk'))
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(import_module(name), optionflags=flags)
    assert attempted and not failed

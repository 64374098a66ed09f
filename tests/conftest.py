import gc
import os
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from hopmm.datasets.toy import write_toy_table
from tests.evaluation.stand_in import judge_endpoint
from tests.layouts import write_camvid, write_cityscapes, write_drivelm
from tools.dataset_converters.cityscapes import convert_labels

# Files of few but long tests. One that started last would leave the other worker idle.
LONG_FILES = [
    *('test_docs', 'test_kills', 'test_distributed', 'test_install', 'test_xtuner'),
    *('test_stopping', 'test_efficient', 'test_gpu_report', 'test_study', 'test_quickstart'),
]


def pytest_configure():
    paths = [str(Path(__file__).with_name('startup')), os.environ.get('PYTHONPATH')]
    os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, paths))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts the long files first, and then those with the most tests."""
    ranks = {name: rank for rank, name in enumerate(LONG_FILES)}
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (ranks.get(item.path.stem, len(ranks)), -counts[item.path]))


def pytest_collection_finish():
    """From here on the collector skips what was imported, and frees the tests' models promptly."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(scope='session')
def toy_table(tmp_path_factory):
    """12 questions on 4 scenes."""
    return write_toy_table(tmp_path_factory.mktemp('toy'), 'toy', scenes=4)


@pytest.fixture(scope='session')
def toy_root(tmp_path_factory):
    root = tmp_path_factory.mktemp('data')
    write_camvid(root / 'camvid')
    convert_labels(write_cityscapes(root / 'cityscapes'))
    write_drivelm(root / 'drivelm')
    return root


@pytest.fixture
def toy_data(toy_root, monkeypatch):
    """Makes toy scenes, in CamVid's, Cityscapes' and DriveLM's layouts, the configs' data."""
    monkeypatch.setenv('HOPMM_DATA', str(toy_root))
    return toy_root


@pytest.fixture
def endpoint(tmp_path):
    """A stand-in judge, which says 50 until it is given another `reply`."""
    with judge_endpoint(tmp_path / 'marks') as server:
        yield server


@pytest.fixture(scope='session')
def base_folder(tmp_path_factory):
    """Gives the folder of a tiny random VLM, by its model_type."""
    from tests.bases import save_base

    return cache(lambda kind: save_base(kind, tmp_path_factory.mktemp(kind)))

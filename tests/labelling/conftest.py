import pytest
from mmengine.config import Config

from hopmm.config.loading import load_config
from hopmm.models import HoP
from hopmm.models.tiny import shrink
from tests.layouts import write_picture, write_video


@pytest.fixture(scope='session')
def model(tmp_path_factory):
    """The path of a tiny baseline's config."""
    path = tmp_path_factory.mktemp('model') / 'tiny.py'
    parts = dict(shrink(load_config('smolvlm-256m_camvid').model), max_new_tokens=3)
    Config(dict(model=parts, precision='fp32')).dump(str(path))
    return path


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """Makes a folder with two videos and an image, and goes to its parent."""
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / 'fleet/a.mp4', frames=100)
    write_video(tmp_path / 'fleet/van 2/b.mp4', frames=30).rename('fleet/van 2/B.MP4')
    write_picture(tmp_path / 'fleet/c.JPG', 200)
    return tmp_path / 'fleet'


@pytest.fixture
def asked(monkeypatch):
    """The samples that the model answers. Once it has `asked.limit`, Ctrl-C comes."""

    class Asked(list):
        limit = None

    samples, forward = Asked(), HoP.forward

    def spy(model, batch, **options):
        if samples.limit is not None and len(samples) >= samples.limit:
            raise KeyboardInterrupt
        samples.extend(batch)
        return forward(model, batch, **options)

    monkeypatch.setattr(HoP, 'forward', spy)
    return samples

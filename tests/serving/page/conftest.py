"""Real Chromium, a tiny model and its files."""

import pytest
from PIL import Image

from tests.browsing import chromium
from tests.helpers import frame
from tests.serving.page.visiting import MARKUP
from tests.serving.running import tiny_inferencer


@pytest.fixture(scope='module')
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def kept_files(tmp_path, monkeypatch):
    monkeypatch.setenv('GRADIO_TEMP_DIR', str(tmp_path / 'gradio'))
    return tmp_path / 'gradio/hopmm'


@pytest.fixture
def ask(monkeypatch):
    """Its answers are token ids, so that they differ, and hold markup."""
    ask = tiny_inferencer(video=dict(num_frames=3), max_new_tokens=4)
    monkeypatch.setattr(ask.model.llm, 'detokenize', lambda ids: f'{MARKUP} {list(ids)}')
    return ask


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f'{name}.png' for name in ('front', 'left', 'back')]
    for seed, path in enumerate(paths):
        Image.fromarray(frame(seed).pixels).save(path)
    return paths


@pytest.fixture
def video(files, tmp_path):
    first, *rest = map(Image.open, files)
    first.save(tmp_path / 'clip.gif', save_all=True, append_images=rest, duration=500)
    return tmp_path / 'clip.gif'

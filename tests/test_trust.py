"""A checkpoint runs no code that its user has not named, installed, trained with or trusted."""

import json
import shutil
import sys

import pytest

from hopmm import UserError
from hopmm.apis import runs
from hopmm.config.trust import import_stored_code
from hopmm.registry import HINTS
from tests.helpers import error_of, output_of, tiny_config

PLUGIN = """
from pathlib import Path
from hopmm.models import WordHint
from hopmm.registry import HINTS

Path('ran').touch()

@HINTS.register_module(force=True)
class Greeting(WordHint):
    reads = ('frames',)

    def __init__(self, text_width):
        super().__init__()
        self.out_width = text_width

    def describe(self, features, context):
        return [' Hello.'] * len(context.frames)
"""


@pytest.fixture
def enter(monkeypatch):
    """Goes to a folder as a new process would, with the plugin not yet imported."""
    path = list(sys.path)

    def enter(folder):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, 'path', list(path))
        (folder / 'ran').unlink(missing_ok=True)
        sys.modules.pop('greeting', None)

    yield enter
    sys.modules.pop('greeting', None)
    HINTS.module_dict.pop('Greeting', None)


def test_own_plugins_need_no_flag_and_anothers_do(enter, toy_table, tmp_path, capsys):
    (mine := tmp_path / 'mine').mkdir()
    (mine / 'greeting.py').write_text(PLUGIN)
    enter(mine)
    options = {
        'custom_imports.imports': ['greeting'],
        'model.hints.mine.type': 'Greeting',
        'train_cfg.max_iters': 1,
        'val_cfg': None,
    }
    runs.train(tiny_config(toy_table, mine / 'run', options, 'smolvlm-256m_camvid'))
    ask = ['ask', toy_table.parent / 'images/toy/toy-0000.png', '-q', 'Go?', '--model', 'run']
    enter(mine)
    answer = output_of(capsys, *ask)

    theirs = shutil.copytree(mine, tmp_path / 'theirs')
    enter(theirs)
    assert 'would run the module greeting' in error_of(capsys, *ask)
    assert not (theirs / 'ran').exists()
    for flags in (['--trust-code'], ['--custom-imports', 'greeting']):
        enter(theirs)
        assert output_of(capsys, *ask, *flags) == answer and (theirs / 'ran').exists()

    output_of(capsys, 'export', '--model', 'run', '--out', 'export')
    enter(theirs)
    assert 'would run the module greeting' in error_of(capsys, *ask[:-1], 'export')
    assert json.loads((theirs / 'export/hopmm.json').read_text())['plugins'] == {'greeting': None}


@pytest.mark.parametrize(
    ('part', 'named'),
    [
        (dict(type='greeting'), 'the module greeting'),
        (dict(type='greeting.Greeting'), 'the module greeting'),
        (dict(type='Greeting', _scope_='greeting'), 'the module greeting'),
        (dict(type='os.system'), 'the type os.system'),
        (dict(type='hopmm.utils.files.write_text'), 'the type hopmm.utils.files.write_text'),
        (dict(architecture='greeting.py'), 'the config file greeting.py'),
        (dict(architecture='mmdet::../../greeting.py'), 'the config file mmdet::'),
        (dict(attention='someone/kernel'), 'attention='),
        (dict(processor=dict(trust_remote_code=True)), 'trust_remote_code='),
    ],
)
def test_no_other_setting_runs_code(enter, tmp_path, part, named):
    (tmp_path / 'greeting.py').write_text(PLUGIN)
    enter(tmp_path)
    with pytest.raises(UserError, match=f'would run {named}'):
        import_stored_code({'model': {'hints': {'mine': part}}}, {}, tmp_path)
    assert not (tmp_path / 'ran').exists()


def test_hopmms_own_classes_and_the_toolboxes_configs_are_no_foreign_code(tmp_path):
    parts = [
        dict(type='hopmm.models.hop.HoP'),
        dict(type='mmdet.DINO', architecture='mmdet::a/b.py'),
    ]
    config = {'model': {'parts': parts}, 'custom_imports': {'imports': ['absent_metric']}}
    assert import_stored_code(config, {}, tmp_path) is None

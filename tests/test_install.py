"""hopmm as an installed package, outside the checkout, with a plugin that is a package too."""

import json
import re
import shutil
import site
import subprocess
import sys
import venv
from urllib.request import Request, urlopen
from zipfile import ZipFile

import pytest
import transformers

from hopmm import __version__
from hopmm.apis.environment import describe_environment
from hopmm.cli import main
from hopmm.media.images import read_frame
from tests.helpers import HOP, ROOT, free_port, run_program
from tests.serving.running import user

PLUGIN = {
    'pyproject.toml': """
[project]
name = "hopmm-teacher-hint"
version = "1.0"

[project.entry-points."hopmm.plugins"]
teacher = "teacher_hint"
""",
    'teacher_hint.py': """
from torch import nn
from transformers import AutoConfig, ViTModel

from hopmm.models import Backbone, Hint
from hopmm.registry import HINTS
from hopmm.structures import Tokens


@HINTS.register_module()
class TeacherHint(Hint):
    out_width = 8

    def __init__(self, pretrained):
        super().__init__()
        config = AutoConfig.from_pretrained(pretrained)
        self.teacher = Backbone(ViTModel, config, pretrained)
        self.embed = nn.Linear(config.hidden_size, self.out_width)

    def extract(self, context):
        return {'tokens': self.teacher(pixel_values=context.images(32)).last_hidden_state}

    def forward(self, features, context):
        return Tokens.dense(self.embed(features['tokens']))
""",
}
PLUGIN_CONFIG = f"""
_base_ = 'hopmm::hop/{HOP}.py'
model = dict(hints=dict(teacher=dict(type='TeacherHint', pretrained='teacher')))
"""


@pytest.fixture(scope='module')
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp('sources')
    tree = folder / 'tree'
    for name in ('hopmm', 'configs', 'tools'):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns('__pycache__'))
    packaging = 'setup.py', 'pyproject.toml', 'MANIFEST.in', 'model-index.yml'
    for name in (*packaging, 'README.md', 'LICENSE'):
        shutil.copy(ROOT / name, tree)
    git = ['git', '-c', 'user.name=test', '-c', 'user.email=test@example.com']
    for command in (['init'], ['add', '.'], ['commit', '-m', 'All']):
        subprocess.run([*git, *command], cwd=tree, check=True, capture_output=True)
    built = run_program(sys.executable, '-m', 'build', '--outdir', folder, tree)
    assert built.returncode == 0, built.stderr
    wheel, sdist = (str(next(folder.glob(pattern))) for pattern in ('*.whl', '*.tar.gz'))
    return {'wheel': wheel, 'sdist': sdist, 'git': f'git+{tree.as_uri()}'}


class Installation:
    """A new environment. It borrows the tests' own copies of the dependencies, and not of hopmm."""

    def __init__(self, folder, source):
        self.folder, self.bin = folder, folder / 'env' / 'bin'
        venv.create(folder / 'env', symlinks=True)
        (packages,) = folder.glob('env/lib/*/site-packages')
        self.pip('install', '--no-deps', source)
        (packages / 'borrowed.pth').write_text('\n'.join(site.getsitepackages()))

    def pip(self, *words):
        done = run_program(sys.executable, '-m', 'pip', '--python', self.bin / 'python', *words)
        assert done.returncode == 0, done.stderr

    def hopmm(self, *words, status=0):
        done = run_program(self.bin / 'hopmm', *words, cwd=self.folder)
        assert done.returncode == status, done.stderr
        assert not re.search('Warning|WARNING|Traceback|site-packages', done.stderr), done.stderr
        return done


def on_table(table):
    tables = (f'{stage}_dataloader.dataset.ann_file={table}' for stage in ('train', 'val', 'test'))
    return ['--tiny', '--cfg-options', *tables, 'model.max_new_tokens=2']


@pytest.mark.slow
def test_configs_work_by_name_outside_the_checkout(sources, toy_table, tmp_path, monkeypatch):
    monkeypatch.delenv('PYTHONPATH')  # so that these processes start just as a user's do
    installed = Installation(tmp_path, sources['wheel'])
    name = f'efficient-{HOP}'  # which also imports the toolboxes, the noisiest of the packages
    checkpoint = installed.hopmm('train', name, *on_table(toy_table)).stdout.strip()
    assert (
        'accuracy'
        in installed.hopmm('test', name, checkpoint, '--allow-leakage', *on_table(toy_table)).stdout
    )
    frame = next(toy_table.parent.glob('images/*/*.png'))
    asked = installed.hopmm('ask', frame, '-q', 'Go?', '--model', checkpoint, '--json')
    assert json.loads(asked.stdout)[0]['question'] == 'Go?'
    assert list(tmp_path.glob(f'env/lib/*/site-packages/hopmm/.mim/configs/*/{name}.py'))


@pytest.mark.slow
def test_mim_lists_trains_and_tests(sources, toy_table, tmp_path, monkeypatch):
    monkeypatch.delenv('PYTHONPATH')
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    installed = Installation(tmp_path, sources['wheel'])
    # Without opendatalab, which only `mim download` needs. mim imports pkg_resources.
    needed = 'openmim', 'model-index', 'ordered-set', 'tabulate', 'colorama', 'setuptools<81'
    installed.pip('install', '--no-deps', '--ignore-installed', *needed)

    def mim(*words):
        done = run_program(installed.bin / 'mim', *words, cwd=tmp_path)
        assert done.returncode == 0 and 'Traceback' not in done.stderr, done.stderr
        return done.stdout

    assert re.search(rf'^hopmm +{__version__}', mim('list'), re.M)
    assert HOP in mim('search', 'hopmm', '--local')
    assert "type='HoP'" in mim('run', 'hopmm', 'print_config', HOP)
    in_two = '--launcher', 'pytorch', '--gpus', 2, '--port', free_port()
    mim('train', 'hopmm', f'{HOP}.py', *in_two, '--amp', '--work-dir', 'run', *on_table(toy_table))
    assert '2 process(es)' in next(tmp_path.glob('run/*/*.log')).read_text()
    tested = '--checkpoint', 'run', '--allow-leakage', *on_table(toy_table)
    assert '"accuracy"' in mim('test', 'hopmm', f'{HOP}.py', *tested)


@pytest.mark.slow
@pytest.mark.parametrize('kind', ['sdist', 'git'])
def test_other_sources_install_what_the_wheel_has(sources, kind, tmp_path):
    assert HOP in Installation(tmp_path, sources[kind]).hopmm('list').stdout
    (packages,) = tmp_path.glob('env/lib/*/site-packages')
    with ZipFile(sources['wheel']) as wheel:
        names = [name for name in wheel.namelist() if name.startswith('hopmm/')]
        assert names and all((packages / name).read_bytes() == wheel.read(name) for name in names)


@pytest.mark.slow
def test_a_plugin_package_trains_exports_and_serves(sources, toy_table, tmp_path):
    installed = Installation(tmp_path, sources['wheel'])
    (tmp_path / 'plugin').mkdir()
    for name, text in PLUGIN.items():
        (tmp_path / 'plugin' / name).write_text(text)
    installed.pip('install', tmp_path / 'plugin')
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(tmp_path / 'teacher')
    (tmp_path / 'mine.py').write_text(PLUGIN_CONFIG)

    installed.hopmm('train', 'mine.py', '--work-dir', 'run', *on_table(toy_table))
    frame = next(toy_table.parent.glob('images/*/*.png'))
    question = ['ask', frame, '-q', 'Go?', '--max-new-tokens', 2, '--json', '--model']
    (expected,) = json.loads(installed.hopmm(*question, 'run').stdout)
    installed.hopmm('export', '--model', 'run', '--out', 'exported')
    shutil.rmtree(tmp_path / 'teacher')

    command = [installed.bin / 'hopmm', 'serve', '--model', 'exported', '--port', '0']
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr.readline() == 'Checkpoint: exported\n'
            url = re.search(r'http://127\.0\.0\.1:\d+/v1', line := server.stderr.readline())
            assert url, line
            body = json.dumps({'messages': [user('Go?', read_frame(frame).pixels)]}).encode()
            request = Request(
                f'{url[0]}/chat/completions', body, {'Content-Type': 'application/json'}
            )
            assert (
                json.load(urlopen(request))['choices'][0]['message']['content']
                == expected['answer']
            )
        finally:
            server.terminate()

    installed.pip('uninstall', '--yes', 'hopmm-teacher-hint')
    for model in ('run', 'exported'):
        refusal = installed.hopmm(*question, model, status=2).stderr
        assert 'needs the plugin hopmm-teacher-hint' in refusal


def test_help_imports_nothing_heavy_and_a_plain_config_finds_hopmms(tmp_path):
    (tmp_path / 'mine.py').write_text(PLUGIN_CONFIG)
    code = (
        'import sys, hopmm.cli\n'
        "assert not {'torch', 'numpy', 'mmengine', 'pydantic'} & sys.modules.keys()\n"
        'from mmengine import Config\n'
        f'print(list(Config.fromfile({str(tmp_path / "mine.py")!r}).model.hints))'
    )
    done = run_program(sys.executable, '-c', code)
    assert "['affinity', 'semantic', 'question', 'teacher']" in done.stdout, done.stderr


def test_env_names_the_engines_and_two_mmcvs_in_one_folder(monkeypatch, capsys):
    assert main(['env']) == 0
    assert re.search(r'^engine DDP +yes, over (gloo|nccl)$', capsys.readouterr().out, re.M)
    monkeypatch.setattr(
        'hopmm.apis.environment._version', {'mmcv': '2.0.1', 'mmcv-lite': '2.1.0'}.get
    )
    report = describe_environment()
    assert 'mmcv 2.0.1 and mmcv-lite 2.1.0 share one folder' in report['mmcv']
    assert 'pip install ".[xtuner]"' in report['engine xtuner']

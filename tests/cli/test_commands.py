import json
import shutil
import sys
from argparse import Namespace

import pytest

from hopmm import list_models
from hopmm.cli import _COMMANDS, main
from hopmm.cli.options import read_config
from hopmm.errors import UserError
from tests.helpers import HOP, error_of, read_rows, run_options, run_program


def arguments(table, work_dir, *more):
    options = [f'{key}={value}' for key, value in run_options(table, work_dir).items()]
    return ['--tiny', '--cfg-options', *options, *more]


@pytest.mark.parametrize(
    'config', [HOP, 'smolvlm-256m_camvid', 'efficient-hop_smolvlm-256m_camvid']
)
def test_train_test_and_ask_agree(config, toy_table, tmp_path, capsys):
    assert main(['train', str(config), *arguments(toy_table, tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert out == f'{tmp_path / "iter_2"}\n'
    assert 'eta: ' in err and 'Iter(val)' in err

    predictions = tmp_path / 'new' / 'out.jsonl'
    test = ['test', str(config), out.strip(), '--allow-leakage', '--out', str(predictions)]
    assert main([*test, *arguments(toy_table, tmp_path)]) == 0
    assert 'accuracy/light' in json.loads(capsys.readouterr().out)

    row = read_rows(toy_table)[0]
    ask = ['ask', str(toy_table.parent / row['images'][0]), '-q', row['question'], '-q', 'Go?']
    assert main([*ask, '--model', str(tmp_path), '--max-new-tokens', '8', '--json']) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert first['answer'] == read_rows(predictions)[0]['answer']
    assert second['question'] == 'Go?'


def test_resume_goes_on_from_the_work_folder_or_else_starts_as_configured(
    toy_table, tmp_path, capsys
):
    train = ['train', HOP, '--no-validate', '--resume']
    assert main([*train, *arguments(toy_table, tmp_path / 'first')]) == 0
    second = [*train, *arguments(toy_table, tmp_path / 'second', f'load_from={tmp_path / "first"}')]
    assert main(second) == 0
    assert f'Loaded {tmp_path / "first" / "iter_2"}' in capsys.readouterr().err
    assert main(second) == 0
    err = capsys.readouterr().err
    assert f'Loaded {tmp_path / "second" / "iter_2"}' in err and 'Iter(train)' not in err


def test_list(capsys):
    assert main(['list']) == 0
    short = capsys.readouterr().out
    shown = [line.split()[0] for line in short.splitlines() if line.startswith('  ')]
    assert short.startswith('Fine-tune') and HOP in shown and len(shown) < 15
    assert f'has all {len(list_models())}' in short
    assert main(['list', 'hop-k']) == 0
    assert capsys.readouterr().out.split() == list_models('hop-k') != []
    assert main(['list', '--all']) == 0
    assert capsys.readouterr().out.split() == list_models()
    assert {HOP, 'smolvlm-256m_camvid'} <= set(list_models())
    assert list_models('hop_smol*camvid') == [f'efficient-{HOP}', HOP, f'{HOP}2']
    assert main(['list', '--long', 'hop-concat']) == 0
    assert "concatenation (the paper's Lingo-Judge: 58.8)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        ('model.fusion.type=Joint', "unknown type 'Joint'; the registered ones are Concatenation"),
        ('model.fusion.balanse=True', 'model.fusion.balanse: JointCrossAttention takes no such'),
        ('model.fussion.balance=True', 'model.fussion: HoP takes no such key'),
        ('model.hints.afinity=None', 'no such hint to drop'),
        ('modle.fusion=None', "nothing takes 'modle'"),
        ('train_cfg.max_epoch=2', 'train_cfg.max_epoch: QATrainLoop takes no such key'),
        ('train_cfg.max_epochs=0', 'train_cfg.max_epochs must be a whole number'),
        ('train_dataloader.batchsize=2', 'train_dataloader.batchsize'),
        ('train_dataloader.sampler.type=DefaultSampler', 'GlobalBatchSampler'),
        ('test_dataloader.dataset.annfile=x', 'test_dataloader.dataset.annfile'),
        ('train_dataloader.drop_last=True', 'train_dataloader.drop_last'),
        ('test_dataloader.shuffle=True', 'test_dataloader.shuffle'),
        ('optim_wrapper.lr=1', 'optim_wrapper.lr'),
        ('optim_wrapper.optimizer.learning_rate=1', 'AdamW takes no such key'),
        ('optim_wrapper.accumulative_counts=2', 'global_batch_size'),
        ('default_hooks.logger.every=2', 'default_hooks.logger.every'),
        ('randomness.sead=2', 'randomness.sead'),
        ('custom_imports.imports=no_such_plugin', 'cannot import no_such_plugin'),
        ('load_from=nowhere', 'nowhere: not a hopmm checkpoint'),
        ('resume', 'KEY=VALUE'),
    ],
)
def test_an_option_that_nothing_takes(option, message, toy_table, tmp_path, capsys):
    assert message in error_of(capsys, 'train', HOP, *arguments(toy_table, tmp_path, option))


def test_a_corrupt_image_in_a_loaders_worker(toy_table, tmp_path, capsys):
    data = shutil.copytree(toy_table.parent, tmp_path / 'data')
    (data / 'images' / 'toy' / 'toy-0000.png').write_text('not a picture')
    options = arguments(data / 'toy.jsonl', tmp_path, 'test_dataloader.num_workers=1')
    message = error_of(capsys, 'test', HOP, '--pretrained', *options)
    assert 'toy.jsonl, line 1: cannot read the image' in message and 'toy-0000.png' in message


def test_bad_questions_frames_and_models(toy_table, capsys):
    picture = next(toy_table.parent.glob('images/toy/*'))
    assert 'gone.jpg' in error_of(capsys, 'ask', 'gone.jpg', '-q', 'Go?', '--model', HOP)
    assert 'is empty' in error_of(capsys, 'ask', picture, '-q', ' ', '--model', HOP)
    assert 'hopmm list' in error_of(capsys, 'ask', picture, '-q', 'Go?', '--model', 'hop')


def test_a_checkpoint_of_another_model(toy_table, tmp_path, capsys):
    options = arguments(toy_table, tmp_path)
    assert main(['train', 'smolvlm-256m_camvid', '--no-validate', *options]) == 0
    test = ['test', HOP, str(tmp_path), '--allow-leakage', *options]
    assert main(test) == 0  # the config gives only the data
    named = 'model.fusion.type=Concatenation'
    assert 'iter_2 does not fit' in error_of(capsys, *test, named)
    assert 'one of the inputs' in error_of(
        capsys, 'test', HOP, '--pretrained', '--out', toy_table, *options
    )


@pytest.mark.slow
def test_a_model_that_cannot_be_downloaded(tmp_path):
    options = ['--work-dir', tmp_path, '--cfg-options', 'model.llm.pretrained=nobody/nothing']
    done = run_program(sys.executable, 'tools/test.py', HOP, '--pretrained', *options)
    assert (done.returncode, done.stdout) == (2, '')
    assert 'Traceback' not in done.stderr
    assert 'model.llm: cannot download nobody/nothing' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize('command', ['', *_COMMANDS, 'data check', 'data split', 'data convert'])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match='0'):
        main([*command.split(), '--help'])
    assert capsys.readouterr().out.startswith(f'usage: hopmm {command}')


def overridden(text):
    options = [f'load_from={text}']
    given = dict(config='smolvlm-256m_camvid', cfg_options=options, tiny=False, work_dir=None)
    return read_config(Namespace(**given)).load_from


@pytest.mark.parametrize(
    ('text', 'value'),
    [
        ('/data/My Drive (old)/t.csv', '/data/My Drive (old)/t.csv'),
        ('Say "yes"', 'Say "yes"'),
        ("'Yes, or no?'", 'Yes, or no?'),
        ("['traffic light','car']", ['traffic light', 'car']),
        ('[0.5, 0.75]', [0.5, 0.75]),
        ('[ (car, bus), 2 ]', [('car', 'bus'), 2]),
    ],
)
def test_an_override_keeps_the_spaces_in_a_path_or_a_phrase(text, value):
    assert overridden(text) == value


def test_an_override_that_may_be_a_phrase_or_a_list_is_refused():
    with pytest.raises(UserError, match='load_from: quote the texts'):
        overridden('traffic light,car')

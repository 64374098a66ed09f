"""Which checkpoint a command takes, with which settings, and on which data it may be scored."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from hopmm import HoPInferencer, UserError
from hopmm.apis import runs
from hopmm.apis.export import export
from hopmm.apis.label import label
from hopmm.config.loading import load_config
from hopmm.datasets import QADataset
from hopmm.datasets.toy import write_toy_table
from hopmm.models.checkpoints.as_trained import model_as_trained
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.readers import read_records
from hopmm.readers.leakage import find_leak, hash_records
from tests.cli.test_commands import arguments
from tests.helpers import (
    error_of,
    logged,
    needs_base,
    output_of,
    read_rows,
    run_options,
    tiny_config,
    write_rows,
)

BASELINE = 'smolvlm-256m_camvid'


@pytest.fixture(scope='module')
def tables(tmp_path_factory):
    """Training and validation tables with sentences as answers, and a test table with choices."""
    folder = tmp_path_factory.mktemp('tables')
    rows = {name: read_rows(write_toy_table(folder, name, 4)) for name in ('train', 'val', 'test')}
    for name in ('train', 'val'):
        for row in rows[name]:
            row.update(answer=f'I would say: {row["answer"]}', drive=name)
    for row in rows['test'][:6]:
        row['choices'] = [row['answer'], 'Other.']
    return {name: write_rows(folder / f'{name}.jsonl', own) for name, own in rows.items()}


def train(tables, work_dir, options=None):
    options = {
        'val_dataloader.dataset.ann_file': str(tables['val']),
        'test_dataloader.dataset.ann_file': str(tables['test']),
        'default_hooks.checkpoint.save_best': 'auto',
        'train_cfg': dict(max_iters=3, val_interval=1),
        'model.video': dict(num_frames=2),
        **(options or {}),
    }
    runs.train(tiny_config(tables['train'], work_dir, options, BASELINE))
    return work_dir


@pytest.fixture(scope='module')
def run(tables, tmp_path_factory):
    return train(tables, tmp_path_factory.mktemp('run'))


def test_sentences_choose_the_best_by_validation_loss(tables, run):
    model, samples = HoPInferencer(run).model, list(QADataset(tables['val']))
    with torch.no_grad():
        loss = float(model(samples, mode='loss')['loss'])
    assert Checkpoint.open(run / 'best').meta['best'] == {'loss': pytest.approx(loss, rel=1e-4)}
    rows = read_rows(next(run.glob('*/vis_data/scalars.json')))
    assert loss == pytest.approx(min(row['loss'] for row in rows if 'token_f1' in row), rel=1e-4)


@pytest.mark.parametrize(
    ('options', 'name'), [({}, 'accuracy'), ({'val_evaluator.metrics': ['token_f1']}, 'token_f1')]
)
def test_short_answers_or_a_named_metric_choose_by_that(tables, toy_table, tmp_path, options, name):
    train({**tables, 'val': toy_table}, tmp_path, {**options, 'train_cfg.max_iters': 1})
    assert list(Checkpoint.open(tmp_path / 'best').meta['best']) == [name]


def test_too_little_validation_keeps_the_last_and_says_so(tables, tmp_path):
    train(tables, tmp_path, {'val_dataloader.dataset.indices': 3, 'train_cfg.max_iters': 1})
    assert 'too few to choose a checkpoint by' in next(tmp_path.glob('*/*.log')).read_text()
    assert HoPInferencer(tmp_path / 'best').checkpoint == str(tmp_path / 'iter_1')


def test_one_clip_is_trained_on_and_not_validated(tables, tmp_path):
    rows = [{**row, 'clip': 'one'} for row in read_rows(tables['train'])[:3]]
    table = write_rows(tables['train'].with_name('one.jsonl'), rows)
    shares = {'train_dataloader.dataset.without_share': 0.05, 'val_dataloader.dataset.share': 0.05}
    train({**tables, 'train': table, 'val': table}, tmp_path, shares)
    assert Checkpoint.open(tmp_path, best=True).meta['samples'] == 3
    assert not logged(tmp_path, 'token_f1')


def test_the_best_is_not_chosen_on_a_drive_of_the_training_data(tables, tmp_path):
    rows = [{**row, 'drive': 'train'} for row in read_rows(tables['val'])]
    table = write_rows(tables['val'].with_name('same-drive.jsonl'), rows)
    with pytest.raises(UserError, match='line 1: the drive train is in the training data'):
        train({**tables, 'val': table}, tmp_path)


def test_a_test_needs_a_checkpoint_takes_the_best_and_uses_choices(tables, run, tmp_path, capsys):
    options = arguments(tables['test'], tmp_path)
    assert 'or pass --pretrained' in error_of(capsys, 'test', BASELINE, *options)
    scores = json.loads(output_of(capsys, 'test', BASELINE, '--pretrained', *options))
    assert scores['checkpoint'] == 'pretrained'

    out = tmp_path / 'out.jsonl'
    scores = json.loads(output_of(capsys, 'test', BASELINE, run, '--out', out, *options))
    assert (
        {scores['checkpoint']} == {row['checkpoint'] for row in read_rows(out)} == {f'{run}/best'}
    )
    assert ['probabilities' in row for row in read_rows(out)] == [True] * 6 + [False] * 6
    assert 'accuracy' in output_of(capsys, 'score', out, '--references', tables['test'])

    frame = tables['test'].parent / 'images/test/test-0000.png'
    (answer,) = json.loads(output_of(capsys, 'ask', frame, '-q', 'Go?', '--model', run, '--json'))
    assert answer['checkpoint'] == f'{run}/best'


def test_where_training_starts_is_no_checkpoint_to_test(run, tmp_path):
    (tmp_path / 'mine.py').write_text(
        f"_base_ = 'hopmm::baselines/{BASELINE}.py'\nload_from = '{run}'"
    )
    with pytest.raises(UserError, match='name the checkpoint'):
        runs.checkpoint_to_test(load_config(tmp_path / 'mine.py'), None, False)
    cfg = load_config(BASELINE, {'load_from': str(run)})
    assert runs.checkpoint_to_test(cfg, None, False) == f'{run}/best'


def test_a_checkpoint_keeps_its_settings_unless_they_are_named(run, tmp_path):
    config = tmp_path / 'four.py'
    config.write_text(
        f"_base_ = 'hopmm::baselines/{BASELINE}.py'\n"
        "model = dict(video=dict(num_frames=4), frame_label='{number}:')"
    )
    model = HoPInferencer(config, weights=run).model
    assert model.video.num_frames == 2 and model.llm.prompt_encoder.labels is None

    def frames(cfg):
        return model_as_trained(Checkpoint.open(run), cfg)['video']['num_frames']

    assert frames(load_config(config, {'model.video.num_frames': 4})) == 4
    assert frames(load_config(config, {'model': dict(max_new_tokens=3)})) == 2
    cfg = load_config(config)
    cfg.model.video.num_frames = 3
    assert frames(cfg) == 3


@pytest.mark.parametrize(
    ('trained', 'written', 'expected'),
    [('a/one', 'b/two', 'a/one'), ('/gone', 'b/two', 'b/two'), ('a/one', '.', '.')],
)
def test_weights_are_found_where_they_have_moved(run, tmp_path, trained, written, expected):
    (tmp_path / 'mine.py').write_text(f"model = dict(type='HoP', base='{written}')")
    meta = {'config': {'model': {'type': 'HoP', 'base': trained}}}
    checkpoint = replace(Checkpoint.open(run), meta=meta)
    assert model_as_trained(checkpoint, load_config(tmp_path / 'mine.py'))['base'] == expected


def test_trained_rows_are_refused_wherever_they_are(tables, run, tmp_path, capsys):
    def command(table, checkpoint=run):
        return ['test', BASELINE, checkpoint, *arguments(table, tmp_path)]

    seen = read_rows(tables['train'])[5]
    shutil.copy(tables['train'].parent / seen['images'][0], tmp_path / 'copy.png')
    table = write_rows(
        tmp_path / 't.jsonl', [dict(images='copy.png', question='Go?', answer='No.')]
    )
    export(run, tmp_path / 'export')
    options = {'load_from': str(run), 'val_cfg': None, 'train_cfg.max_iters': 1}
    later = train({**tables, 'train': tables['val']}, tmp_path / 'later', options)
    for checkpoint in (run, tmp_path / 'export', later):
        assert 'copy.png is in the training data' in error_of(capsys, *command(table, checkpoint))
    assert 'accuracy' in output_of(capsys, *command(table), '--allow-leakage')
    cfg = load_config(BASELINE, {'model.video.max_frames': 8})
    cfg.model.video.num_frames = 4  # as another config file might have it
    video = model_as_trained(Checkpoint.open(tmp_path / 'export'), cfg)['video']
    assert video == dict(num_frames=2, max_frames=8)
    assert 'has its own parts' in error_of(
        capsys, *command(table, tmp_path / 'export'), 'model.llm.freeze=True'
    )

    rows = [{**row, 'drive': 'train'} for row in read_rows(tables['test'])]
    table = write_rows(tables['test'].with_name('continued.jsonl'), rows)
    assert 'the drive train is in the training data (12 of 12' in error_of(capsys, *command(table))
    assert 'accuracy' in output_of(capsys, *command(table), 'test_cfg.allow_leakage=[train]')


def test_labels_are_not_scored_on_trained_rows_and_a_files_name_is_no_drive(
    tables, run, tmp_path, capsys
):
    def score(name):
        out = tmp_path / f'{name}.csv'
        label(tables[name], model=run, out=out, workers=0, max_new_tokens=2)
        return ['score', out, '--references', tables[name]]

    assert 'is in the training data' in error_of(capsys, *(command := score('train')))
    assert output_of(capsys, *command, '--allow-leakage') and output_of(capsys, *score('test'))

    months = []
    for month in ('jan', 'feb'):
        (tmp_path / month).mkdir()
        (tmp_path / month / '0.mp4').write_text(month)
        row = dict(file='0.mp4', question='Go?', answer='No.')
        months.append(read_records(write_rows(tmp_path / month / 'labels.jsonl', [row])))
    assert find_leak(months[1], hash_records(months[0]), with_groups=True) is None


@needs_base
def test_a_plain_export_keeps_its_frames_and_its_training_data(tables, run, tmp_path):
    export(run, tmp_path / 'plain', format='transformers')
    assert HoPInferencer(tmp_path / 'plain').model.video.num_frames == 2
    options = {**run_options(tables['train'], tmp_path), 'model.base': str(tmp_path / 'plain')}
    with pytest.raises(UserError, match='is in the training data'):
        runs.test(load_config('custom', {**options, 'model.llm.lora': None}), pretrained=True)


def test_a_resumed_run_that_chooses_no_best_sets_the_earlier_one_aside(tables, tmp_path):
    train(tables, tmp_path, {'default_hooks.checkpoint': dict(by_epoch=False, save_best='auto')})
    train(
        tables, tmp_path, {'resume': True, 'load_from': str(tmp_path / 'iter_2'), 'val_cfg': None}
    )
    assert HoPInferencer(tmp_path).checkpoint == str(tmp_path / 'iter_3')
    assert Checkpoint.open(tmp_path / 'best_until_iter_2').meta['best']

"""From a config's data to the model: videos, mixes, and bad rows."""

import json
import sys

import pytest
from mmengine.config import Config
from PIL import Image

from hopmm import HoPInferencer, UserError
from hopmm.apis import runs
from hopmm.datasets import QADataset
from hopmm.engine import HoPRunner
from hopmm.media import Footage
from hopmm.models import HoP
from hopmm.readers import read_records
from hopmm.readers.table import write_table
from hopmm.registry import DATASETS
from tests.helpers import HOP, ROOT, logged, output_of, run_program, tiny_config, write_rows
from tests.layouts import (
    number_of,
    write_drama,
    write_drivegpt4,
    write_lingoqa,
    write_picture,
    write_video,
)

ROW = {'images': ['a.png'], 'question': 'Go?', 'answer': 'Yes.'}


@pytest.fixture
def seen(monkeypatch):
    """The frames of each batch, as the hints get them."""
    batches, build = [], HoP.build_context

    def spy(*arguments):
        context = build(*arguments)
        batches.append([(number_of(f.pixels), f.time, f.camera) for f in context.frames])
        return context

    monkeypatch.setattr(HoP, 'build_context', spy)
    return batches


def test_training_testing_and_asking_see_a_video_alike(tmp_path, seen, capsys):
    video = write_video(tmp_path / 'v.mp4')
    row = {'video': 'v.mp4', 'start': 1, 'end': 2, 'cameras': 'front', 'question': 'Go?'}
    table = write_rows(tmp_path / 't.jsonl', [{**row, 'answer': 'No.'}])
    cfg = tiny_config(table, tmp_path, {'model.video.fps': 2, 'val_cfg': None})
    expected = [(12, 1.2, 'front'), (17, 1.7, 'front')]
    checkpoint = runs.train(cfg)
    assert seen.pop() == expected
    runs.test(cfg, checkpoint, allow_leakage=True)
    assert seen.pop() == expected
    HoPInferencer(checkpoint)(Footage.of([str(video)], 1, 2, cameras=['front']), 'Go?', 1)
    assert seen.pop() == expected
    output_of(capsys, 'ask', video, '-q', 'Go?', '--model', checkpoint, '--max-new-tokens', 1)
    assert [number for number, *_ in seen.pop()] == list(range(2, 100, 5))


def test_a_config_mixes_formats(toy_table, tmp_path):
    lingoqa = dict(type='QADataset', ann_file=str(write_lingoqa(tmp_path / 'val.parquet', True)))
    files = [str(toy_table), str(write_drama(tmp_path))]
    parts = [
        dict(type='QADataset', ann_file=files),
        dict(type='RepeatDataset', dataset=lingoqa, times=2),
    ]
    options = {
        'train_dataloader.dataset': dict(_delete_=True, type='ConcatDataset', datasets=parts),
        'train_dataloader.num_workers': 2,
        'model.video.num_frames': 2,
    }
    loader = HoPRunner.from_cfg(tiny_config(toy_table, tmp_path, options)).train_dataloader
    counts = sorted(len(sample.frames) for batch in loader for sample in batch)
    assert counts == [1] * 12 + [2] * 20 + [5] * 12


@pytest.mark.parametrize(
    ('name', 'sizes'), [('lingoqa', [24, 6]), ('drama', [14, 3]), ('bddx', [18, 18])]
)
def test_the_benchmarks_configs_read_the_documented_layout(tmp_path, monkeypatch, name, sizes):
    folder = tmp_path / name
    if name == 'lingoqa':
        for file in ('action/train', 'scenery/train', 'evaluation/val'):
            write_lingoqa(folder / f'{file}.parquet')
    elif name == 'drama':
        write_drama(folder)
    else:
        for split in ('train', 'test'):
            write_table(folder / f'{split}.jsonl', read_records(write_drivegpt4(folder)))
    monkeypatch.setenv('HOPMM_DATA', str(tmp_path))
    cfg = Config.fromfile(ROOT / 'configs' / '_base_' / 'datasets' / f'{name}.py')
    datasets = (cfg.train_dataloader.dataset, cfg.test_dataloader.dataset)
    assert [len(DATASETS.build(dataset)) for dataset in datasets] == sizes


def test_skipping_is_opt_in_bounded_and_as_if_the_rows_were_not_there(tmp_path, capsys):
    write_picture(tmp_path / 'a.png')
    (tmp_path / 'bad.png').write_text('not a picture')
    bad = [{**ROW, 'images': 'bad.png'}, {**ROW, 'question': ''}]
    table = write_rows(tmp_path / 't.jsonl', [*bad, ROW, {**ROW, 'answer': 'No.'}])

    def train(table, name, limit):
        options = {'train_dataloader.dataset.max_bad_rows': limit, 'val_cfg': None}
        options['train_dataloader.sampler.shuffle'] = False
        runs.train(tiny_config(table, tmp_path / name, options))
        return logged(tmp_path / name)

    with pytest.raises(UserError, match=r'line 2: "question" is empty$'):
        train(table, 'strict', 0)
    with pytest.raises(UserError, match=r'line 1: cannot read.*bad row 2, and max_bad_rows is 1'):
        train(table, 'bounded', 1)
    losses = train(table, 'lenient', 2)
    assert '2 bad rows were skipped' in capsys.readouterr().out
    clean = write_rows(tmp_path / 'clean.jsonl', [ROW, {**ROW, 'answer': 'No.'}])
    assert losses == pytest.approx(train(clean, 'clean', 0))
    with pytest.raises(UserError, match='only training may skip'):
        runs.test(
            tiny_config(table, tmp_path, {'test_dataloader.dataset.max_bad_rows': 2}),
            pretrained=True,
        )


def test_rows_without_an_answer_or_a_question_are_answered_with_max_bad_rows_set(tmp_path):
    write_picture(tmp_path / 'a.png')
    unlabelled = {**ROW, 'answer': None}
    rows = [{**unlabelled, 'question': '', 'empty_question': True}, unlabelled, ROW]
    table, out = write_rows(tmp_path / 't.jsonl', rows), tmp_path / 'out.jsonl'
    options = {'test_dataloader.dataset.max_bad_rows': 1, 'test_cfg.out_file': str(out)}
    runs.test(tiny_config(table, tmp_path / 'run', options), pretrained=True)
    answers = [json.loads(line) for line in out.read_text().splitlines()]
    assert [row['id'] for row in answers] == ['0', '1', '2']
    assert answers[0]['answer'] == '' != answers[1]['answer'] == answers[2]['answer']
    assert len(QADataset(write_rows(table, [unlabelled] * 2), max_bad_rows=1)) == 2
    assert len(QADataset(write_rows(table, [unlabelled, ROW]), max_bad_rows=1)) == 1


@pytest.mark.slow
def test_browsing_shows_the_view_and_the_prompt(toy_table, tmp_path):
    options = ['--tiny', '--cfg-options', f'train_dataloader.dataset.ann_file={toy_table}']
    tool = [sys.executable, 'tools/misc/browse_dataset.py', HOP, '-n', 1, '-o', tmp_path]
    done = run_program(*tool, *options)
    assert done.returncode == 0, done.stderr
    assert '<frame>' in done.stdout and 'What colour is the traffic light?' in done.stdout
    assert Image.open(tmp_path / 'train_0.png').width == 64

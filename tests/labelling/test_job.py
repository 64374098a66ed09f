"""`hopmm label` on folders: its windows, its work and its refusals."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config

from hopmm import HoPInferencer, UserError
from hopmm.labelling.job import WindowCache
from hopmm.labelling.plan import Windows
from hopmm.media import Footage
from hopmm.media.player import Player
from hopmm.models import SigLIPEncoder
from hopmm.models.tiny import shrink
from tests.helpers import SMALL_PARTS, error_of, read_rows
from tests.labelling.running import YES_NO, command, places, run
from tests.layouts import number_of, write_video


@given(st.integers(1, 20_000), st.integers(10, 60), st.integers(2, 80))
def test_windows_follow_their_rule(milliseconds, length, stride):
    end, expected = milliseconds / 1000, []
    for start in range(0, milliseconds, 100 * stride):
        expected.append((start / 1000, min(start + 100 * length, milliseconds) / 1000))
        if expected[-1][1] == end:
            break
    assert Windows.of(length / 10, stride / 10).within(0, end) == expected


@pytest.mark.parametrize('workers', [0, 2])
def test_each_row_is_what_asking_about_its_window_gives(model, fleet, workers):
    for name in ('._a.mp4', 'notes.txt'):
        (fleet / name).write_text('no video')
    (fleet / 'again').symlink_to(fleet)
    summary = run(model, [('Go?', YES_NO), 'Why?'], choices=None, workers=workers, batch_size=4)
    assert (summary.rows, summary.problems) == (10, [])
    assert places()[::2] == [
        *(('fleet/a.mp4', *window) for window in [(0, 4), (4, 8), (8, 10)]),
        ('fleet/c.JPG', None, None),
        ('fleet/van 2/B.MP4', 0, 3),
    ]
    torch.manual_seed(0)
    ask = HoPInferencer(model)
    for row in read_rows('l.jsonl'):
        clip = Footage.of([row['file']], row['start'], row['end'])
        (expected,) = ask(clip, row['question'], choices=row['choices'])
        sure = torch.tensor(expected['log_prob']).exp().item()
        shares = expected.get('probabilities', {})
        assert row['answer'] == expected['answer']
        assert row['confidence'] == pytest.approx(max(shares.values(), default=sure), rel=1e-3)
        assert row['p_No.'] == pytest.approx(shares.get('No.'), abs=1e-5)
        assert row['labelled_by'].startswith(f'model-labelled by {model}')


@pytest.mark.parametrize('hints', [None, SMALL_PARTS['hints']], ids=['baseline', 'HoP'])
def test_a_video_is_decoded_once_and_a_frame_encoded_once_and_then_let_go(fleet, hints):
    write_video(fleet / 'long.mp4', frames=250)
    model = Config(dict(model=shrink(dict(SMALL_PARTS, hints=hints)), precision='fp32'))
    encoded, held, extract, put = [], [], SigLIPEncoder.extract, WindowCache.put

    def spy(encoder, context):
        encoded.extend(number_of(frame.pixels) for frame in context.frames)
        return extract(encoder, context)

    def count(cache, *entry):
        put(cache, *entry)
        held.append(len({key[2] for key in cache._entries}))

    with (
        patch.object(SigLIPEncoder, 'extract', spy),
        patch.object(WindowCache, 'put', count),
        patch.object(Player, '_seek', autospec=True, side_effect=Player._seek) as seek,
    ):
        options = dict(window=5, stride=2, batch_size=2)
        run(model, ['Go?', 'Stop?', 'Why?'], footage='fleet/long.mp4', **options)
    assert encoded == list(range(5, 250, 10)) and max(held) == 5 and seek.call_count == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
def test_cuda_gives_the_cpus_labels(model, fleet):
    for device in ('cpu', 'cuda'):
        run(model, ['Go?', 'Stop?'], f'{device}.jsonl', device=device, workers=2)
    on_cpu, on_gpu = ([r['p_No.'] for r in read_rows(f'{d}.jsonl')] for d in ('cpu', 'cuda'))
    assert on_gpu == pytest.approx(on_cpu, abs=1e-2)


def test_nobodys_file_is_overwritten(model, fleet, capsys):
    Path('mine.jsonl').write_text('{}')
    assert 'has not written it' in error_of(capsys, *command(model, out='mine.jsonl'))
    assert sorted(os.listdir()) == ['fleet', 'mine.jsonl']
    run(model)
    written = Path('l.jsonl').read_text()
    assert 'another window (4.0, not 2.0)' in error_of(capsys, *command(model, '--window', 2))
    Path('other.py').write_text(f'{model.read_text()}\nmodel.update(video=dict(num_frames=2))')
    assert 'another model' in error_of(capsys, *command('other.py'))
    Path('l.jsonl').write_text(edited := written.replace('"answer": "', '"answer": "Not ', 1))
    assert 'has been edited' in error_of(capsys, *command(model))
    assert Path('l.jsonl').read_text() == edited
    os.rename('l.jsonl', 'corrected.jsonl')
    assert run(model).new_rows == 0 and Path('l.jsonl').read_text() == written
    os.remove('l.jsonl')
    assert run('other.py').new_rows == 5

    with closing(sqlite3.connect('l.jsonl.progress')) as journal:
        journal.execute('PRAGMA user_version = 4')
    assert 'format version 4' in error_of(capsys, *command(model))
    Path('l.jsonl.progress').write_text('not a database, but long enough to be taken for one')
    assert 'cannot use l.jsonl.progress' in error_of(capsys, *command(model))


def test_too_many_rows_for_excel_are_refused_before_any_is_answered(model, fleet, asked):
    with patch('hopmm.readers.rows.writing._EXCEL_ROWS', 10):
        run(model, out='l.xlsx')
        with pytest.raises(UserError, match='would have 10 rows'):
            run(model, 'Stop?', out='l.xlsx')
    assert len(asked) == 5


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(footage='nowhere'), 'nowhere: no such file'),
        (dict(footage='empty'), 'no videos or images in empty; 1 other files .* .heic'),
        (dict(footage=['fleet', 'empty/a.heic']), 'a table must be given alone'),
        (dict(questions=()), 'give the questions'),
        (dict(questions=['Go?', 'Go? ']), 'given twice'),
        (dict(out='l.txt'), 'ends in one of .csv'),
        (dict(report='corrected.xlsx'), 'ends in .html'),
        (dict(questions='empty/a.heic'), 'is a file; give it as --questions'),
        (dict(window=0), '--window must be'),
        (dict(stride=float('nan')), '--stride must be'),
        (dict(window=60, stride=1), 'up to 50 times'),
        (dict(workers=-1), '--workers'),
    ],
)
def test_a_mistake_shows_before_the_model_loads(fleet, options, message):
    Path('empty').mkdir()
    Path('empty/a.heic').touch()
    with pytest.raises(UserError, match=message):
        run('no such model', **options)

"""`hopmm label` on folders: its windows, its work, bad files, and going on."""

import hashlib
import json
import os
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config

from hopmm import HoPInferencer, UserError
from hopmm.apis.inferencer import load_model
from hopmm.apis.label import label
from hopmm.labelling import loading, plan
from hopmm.labelling.answering import WindowCache
from hopmm.labelling.windows import Windows
from hopmm.media import Footage
from hopmm.media.player import Player
from hopmm.models import SigLIPEncoder
from hopmm.models.tiny import shrink
from tests.engine.launching import kill, running
from tests.helpers import SMALL_PARTS, error_of, free_port, output_of, read_rows
from tests.layouts import number_of, write_picture, write_video
from tests.media.faults import lose_frames

YES_NO = ['Yes.', 'No.']


def run(model, questions='Go?', out='l.jsonl', footage='fleet', **options):
    options = {'choices': YES_NO, 'workers': 0, **options}
    return label(footage, questions, model=model, out=out, **options)


def command(model, *more, out='l.jsonl', footage='fleet'):
    return [
        'label',
        footage,
        '-q',
        'Go?',
        '--choices',
        *YES_NO,
        '--model',
        model,
        '--out',
        out,
        *more,
    ]


def places(path='l.jsonl'):
    return [(row['file'], row['start'], row['end']) for row in read_rows(path)]


def assert_same_rows(path, other):
    for row, expected in zip(read_rows(path), read_rows(other), strict=True):
        assert row.pop('choices') == expected.pop('choices')
        assert row == pytest.approx(expected, abs=1e-4)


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


def test_bad_files_are_named_and_the_rest_is_labelled(model, fleet, capsys):
    whole = write_video(fleet / 'd.mp4', frames=200, movflags='faststart').read_bytes()
    (fleet / 'd.mp4').write_bytes(whole[: len(whole) * 3 // 4])
    (fleet / 'e.mp4').write_bytes((fleet / 'a.mp4').read_bytes()[:900])
    (fleet / 'f.png').write_text('no image')
    (fleet / 'g.mov').symlink_to('gone.mov')
    bad = 'fleet/d.mp4, fleet/e.mp4, fleet/f.png, fleet/g.mov'
    assert f'4 bad, and passed over: {bad}' in output_of(capsys, *command(model), status=1)
    files = [file for file, *_ in places()]
    assert 0 < files.count('fleet/d.mp4') < 5 and len(files) - files.count('fleet/d.mp4') == 5
    assert ', 0 of them new' in output_of(capsys, *command(model), status=1)

    (fleet / 'd.mp4').write_bytes(whole)
    for name in ('e.mp4', 'f.png', 'g.mov'):
        (fleet / name).unlink()
    assert output_of(capsys, *command(model)) == 'l.jsonl: 10 rows, 5 of them new\n'


def test_windows_around_damage_and_pauses_are_labelled_and_each_run_names_them(model, fleet):
    lose_frames(write_video(fleet / 'a.mp4', frames=200), 50, 60)
    write_video(fleet / 'p.mkv', ticks=[*range(40), *range(4000, 4040)])
    for new_rows in (8, 0):
        summary = run(model)
        assert summary.new_rows == new_rows
        damaged, paused = sorted(problem.cause for problem in summary.problems)
        assert damaged.startswith('fleet/a.mp4 is damaged from 4.')
        assert paused == 'fleet/p.mkv has no frames from 3.9 s to 400 s'
    assert [start for file, start, _ in places() if file == 'fleet/a.mp4'] == [0, 8, 12, 16]
    assert [start for file, start, _ in places() if file == 'fleet/p.mkv'] == [0, 400]


@pytest.mark.parametrize('hangs', [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_file_that_crashes_or_hangs_its_decoder_is_named_and_passed_over(
    model, fleet, monkeypatch, hangs
):
    def sabotage(module, name, faults):
        def read(footage, *more):
            faults.get(Path(footage.files[0]).name, int)()
            return original(footage, *more)

        original = getattr(module, name)
        monkeypatch.setattr(module, name, read)

    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    for name in ('d.mp4', 'e.mp4', 'f.mp4'):
        shutil.copy(fleet / 'a.mp4', fleet / name)
    for name in ('b.png', 'g.png'):
        write_picture(fleet / name)
    sabotage(plan, 'open_video', {'d.mp4': crash})
    sabotage(loading, 'open_video', {'a.mp4': crash, 'e.mp4': signal.pause if hangs else crash})
    sabotage(loading, 'read_footage', {'c.JPG': crash})
    monkeypatch.setattr('hopmm.labelling.workers._TIMEOUT', 10)
    causes = {each.origin[6:]: each.cause for each in run(model, workers=2).problems}
    assert ('hung for 10 s' if hangs else 'crashed') in causes.pop('e.mp4')
    assert sorted(causes) == ['a.mp4', 'c.JPG', 'd.mp4']
    assert all(f'{name}: its decoder crashed (Killed' in causes[name] for name in causes)
    assert [file[6:] for file, *_ in places()] == ['b.png', *['f.mp4'] * 3, 'g.png', 'van 2/B.MP4']


def test_a_bug_in_a_worker_is_not_blamed_on_a_file(model, fleet):
    bug = patch.object(loading, 'read_footage', side_effect=ZeroDivisionError)
    with bug, pytest.raises(RuntimeError, match='ZeroDivisionError'):
        run(model, workers=1)


def test_a_clip_that_the_model_refuses_spares_its_batch_mates(model, fleet):
    rows = ['images,question', 'c.JPG,Go?', f'c.JPG,{"Go" * 5000}?', 'c.JPG,Stop?']
    (fleet / 't.csv').write_text('\n'.join(rows))
    cfg = Config.fromfile(str(model))
    cfg.model.llm.max_length = 500
    summary = run(cfg, (), footage='fleet/t.csv')
    (problem,) = summary.problems
    assert summary.rows == 2 and 'line 3' in problem.origin and 'LLM takes 500' in problem.cause


def test_a_rerun_does_only_what_is_new(model, fleet, asked, capsys):
    run(model, out='whole.jsonl', batch_size=1)
    asked.limit = 5 + 2
    output_of(capsys, *command(model, '--batch-size', 1), status=130)
    asked.limit = None
    assert run(model).new_rows == 3 and len(asked) == 10
    assert_same_rows('l.jsonl', 'whole.jsonl')
    with patch('hopmm.media.video.open_file', side_effect=AssertionError):
        assert run(model)[1:] == (5, 0, 0, [])

    write_video(fleet / 'b.mkv', frames=20)
    (fleet / 'c.JPG').unlink()
    asked.clear()
    assert run(model, ['Stop?', 'Go?']).rows == 11
    assert sorted(sample.question for sample in asked) == ['Go?'] + ['Stop?'] * 5
    write_video(fleet / 'a.mp4', frames=50)
    assert run(model, 'Go?')[1:3] == (9, 4)  # the changed file gets the earlier question too
    assert run(model, 'Go?', choices=['A', 'B'])[1:3] == (9, 4)
    asked.limit = len(asked) + 1
    with pytest.raises(KeyboardInterrupt):
        run(model, 'Is it mistyped?')
    asked.limit = None
    assert run(model, 'Go?')[1:3] == (9, 0)
    os.remove('l.jsonl')
    assert run(model, 'Go?')[1:3] == (4, 0)


def variant(model, **settings):
    cfg = Config.fromfile(str(model))
    cfg.model.update(settings)
    return cfg


def as_first_version(path, versions=()):
    with closing(sqlite3.connect(path)) as journal:
        journal.execute('ALTER TABLE recordings DROP COLUMN lists_choices')
        journal.execute("DELETE FROM notes WHERE key = 'checkpoint'")
        journal.executemany('UPDATE recordings SET version = ? WHERE file = ?', versions)
        journal.execute('PRAGMA user_version = 1')
        journal.commit()


def stamp(path):
    return [os.stat(path).st_size, os.stat(path).st_mtime_ns]


def test_a_first_version_journal_goes_on_and_listing_redoes_only_choices(model, fleet, asked):
    unlisted, questions = variant(model, list_choices=False), [('Go?', YES_NO), 'Why?']
    run(unlisted, questions, choices=None)
    files = {file for file, *_ in places()}
    versions = [(json.dumps([[stamp(f)], f != 'fleet/c.JPG', None]), f) for f in files]
    as_first_version('l.jsonl.progress', versions)
    assert run(unlisted, questions, choices=None, footage='fleet/a.mp4')[1:3] == (10, 0)
    assert run(unlisted, questions, choices=None)[1:3] == (10, 0)
    (fleet / 'c.JPG').unlink()
    asked.clear()
    assert run(model, questions, choices=None)[1:3] == (10, 4)
    assert {sample.question for sample in asked} == {'Go?'}
    assert run(model, questions, choices=None).new_rows == 0


def test_a_first_version_journal_with_a_wrong_length_is_not_trusted(model, fleet):
    unlisted = variant(model, list_choices=False)
    run(unlisted, footage='fleet/a.mp4')
    version = json.dumps([[stamp('fleet/a.mp4')], True, None])
    as_first_version('l.jsonl.progress', [(version, 'fleet/a.mp4')])
    with closing(sqlite3.connect('l.jsonl.progress')) as journal, journal:
        journal.execute('UPDATE recordings SET seconds = 9')
    assert run(unlisted, footage='fleet/a.mp4')[1:3] == (3, 3)


def test_rows_whose_findings_or_image_changed_are_answered_again(model, fleet, asked):
    (labels := fleet / 'labels').mkdir()
    (labels / 'classes.txt').write_text('car\nbus')
    for name in 'xyz':
        write_picture(fleet / f'{name}.png')
        (labels / f'{name}.txt').write_text('0 .5 .5 .2 .2')
    (fleet / 't.csv').write_text('file,findings\nx.png,labels\ny.png,labels\nz.png,labels')
    words = dict(type='SceneWords', sources=dict(own=dict(type='ColumnFindings')))
    cfg = variant(model, hints=dict(scene=words), list_choices=False)

    def lines_answered():
        asked.clear()
        assert run(cfg, footage='fleet/t.csv').rows == 3
        return [int(sample.origin[-1]) for sample in asked]

    def first_version(file):
        row = ['', [], {'findings': 'labels'}, [os.path.realpath(file)], [None, None, [], []]]
        read = hashlib.sha256(json.dumps([*row, stamp(labels)[::-1]]).encode()).hexdigest()[:12]
        return json.dumps([[stamp(file)], False, read]), file

    assert lines_answered() == [2, 3, 4]
    as_first_version('l.jsonl.progress', [first_version(file) for file, *_ in places()])
    os.utime(labels / 'x.txt', (time.time() + 1,) * 2)
    assert lines_answered() == [2]
    (labels / 'y.txt').unlink()
    write_picture(fleet / 'z.png', 77)
    assert lines_answered() == [3, 4]
    labels.rename(fleet / 'away')
    labels.mkdir()
    with pytest.raises(UserError, match='matches no frame'):
        lines_answered()
    labels.rmdir()
    (fleet / 'away').rename(labels)
    assert lines_answered() == []


def test_the_output_names_its_checkpoint_and_a_refusal_the_earlier_one(model, fleet):
    Path('run').mkdir()
    Path('run/last_checkpoint').write_text('run/iter_9')

    def run_with(checkpoint, frames):
        built, cfg = load_model(variant(model, video=dict(num_frames=frames)))
        loaded = built, {**cfg, 'load_from': checkpoint}
        with patch('hopmm.apis.label.load_model', return_value=loaded):
            run('run', footage='fleet/c.JPG', report='l.html')

    run_with('run/iter_9', frames=1)
    assert read_rows('l.jsonl')[0]['labelled_by'].startswith('model-labelled by run/iter_9 (')
    assert 'run/iter_9' in Path('l.html').read_text()
    with pytest.raises(UserError, match='go on with the checkpoint run/iter_9; or name another'):
        run_with('run/best', frames=2)
    as_first_version('l.jsonl.progress')
    with pytest.raises(UserError, match='go on with run/last_checkpoint in place of run;'):
        run_with('run/best', frames=2)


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
        journal.execute('PRAGMA user_version = 3')
    assert 'format version 3' in error_of(capsys, *command(model))
    Path('l.jsonl.progress').write_text('not a database, but long enough to be taken for one')
    assert 'cannot use l.jsonl.progress' in error_of(capsys, *command(model))


def test_too_many_rows_for_excel_are_refused_before_any_is_answered(model, fleet, asked):
    with patch('hopmm.rows.writing._EXCEL_ROWS', 10):
        run(model, out='l.xlsx')
        with pytest.raises(UserError, match='would have 10 rows'):
            run(model, 'Stop?', out='l.xlsx')
    assert len(asked) == 5


def test_the_folder_may_move_with_its_labels(model, fleet, tmp_path_factory, monkeypatch):
    run(model)
    monkeypatch.chdir(shutil.copytree('.', tmp_path_factory.mktemp('moved') / 'desk'))
    assert run(model, footage=Path('fleet').resolve())[1:3] == (5, 0)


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


def answers_saved(path):
    # A kill during a commit leaves a transaction that a read-only connection cannot roll back.
    with suppress(sqlite3.Error), closing(sqlite3.connect(f'file:{path}?mode=rw', uri=True)) as db:
        return db.execute('SELECT count(*) FROM answers').fetchone()[0]
    return 0


@pytest.mark.slow
def test_killed_and_then_divided_over_two_nodes_it_gives_the_same(model, fleet, tmp_path):
    for number in range(6):
        write_video(fleet / f'{number}.mp4', frames=250)
    (fleet / 'bad.mp4').touch()
    whole = run(model, out='whole.jsonl', window=0.5)
    words = command(model, '--window', 0.5, out=tmp_path / 'l.jsonl', footage=fleet)
    with running(sys.executable, '-m', 'hopmm.cli', *words, '--batch-size', 1) as process:
        while not answers_saved('l.jsonl.progress'):
            assert process.poll() is None, process.communicate()[1]
            time.sleep(0.02)
        kill(process)
    left = whole.rows - answers_saved('l.jsonl.progress')
    assert 0 < left < whole.rows and not os.path.exists('l.jsonl')

    launch = ['bash', 'tools/launch.sh', 1, '-m', 'hopmm.cli', *words]
    nodes = dict(NNODES='2', PORT=free_port(), CUDA_VISIBLE_DEVICES='')
    with (
        running(*launch, NODE_RANK='0', **nodes) as first,
        running(*launch, NODE_RANK='1', **nodes) as second,
    ):
        out, err = first.communicate(timeout=300)
        assert (first.returncode, second.wait(60)) == (1, 0) and 'Traceback' not in err, err
    assert f'{whole.rows} rows, {left} of them new' in out and 'bad.mp4' in err
    assert_same_rows('l.jsonl', 'whole.jsonl')

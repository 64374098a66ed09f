"""`hopmm label` goes on from its journal, and does again only what has changed."""

import hashlib
import json
import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from mmengine.config import Config

from hopmm import UserError
from hopmm.apis.model_loading import load_model
from tests.engine.launching import kill, running
from tests.helpers import free_port, output_of, read_rows
from tests.labelling.running import YES_NO, assert_same_rows, command, places, run
from tests.layouts import write_picture, write_video


def test_a_rerun_does_only_what_is_new(model, fleet, asked, capsys):
    run(model, out='whole.jsonl', batch_size=1)
    asked.limit = 5 + 2
    output_of(capsys, *command(model, '--batch-size', 1), status=130)
    asked.limit = None
    assert run(model).new_rows == 3 and len(asked) == 10
    assert_same_rows('l.jsonl', 'whole.jsonl')
    with patch('hopmm.media.video.open_file', side_effect=AssertionError):
        assert run(model)[1:] == (5, 0, 0, [], 0)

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
        for column in ('lists_choices', 'alias', 'content', 'context'):
            journal.execute(f'ALTER TABLE recordings DROP COLUMN {column}')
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


def test_the_folder_may_move_with_its_labels(model, fleet, tmp_path_factory, monkeypatch):
    run(model)
    monkeypatch.chdir(shutil.copytree('.', tmp_path_factory.mktemp('moved') / 'desk'))
    assert run(model, footage=Path('fleet').resolve())[1:3] == (5, 0)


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

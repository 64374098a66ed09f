"""`hopmm label` names each file or clip that it cannot label, and labels the rest."""

import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
from mmengine.config import Config

from hopmm.labelling import batches, plan
from tests.helpers import output_of
from tests.labelling.running import command, places, run
from tests.layouts import write_picture, write_video
from tests.media.faults import lose_frames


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
    sabotage(batches, 'open_video', {'a.mp4': crash, 'e.mp4': signal.pause if hangs else crash})
    sabotage(batches, 'read_footage', {'c.JPG': crash})
    monkeypatch.setattr('hopmm.labelling.workers._TIMEOUT', 10)
    causes = {each.origin[6:]: each.cause for each in run(model, workers=2).problems}
    assert ('hung for 10 s' if hangs else 'crashed') in causes.pop('e.mp4')
    assert sorted(causes) == ['a.mp4', 'c.JPG', 'd.mp4']
    assert all(f'{name}: its decoder crashed (Killed' in causes[name] for name in causes)
    assert [file[6:] for file, *_ in places()] == ['b.png', *['f.mp4'] * 3, 'g.png', 'van 2/B.MP4']


def test_a_bug_in_a_worker_is_not_blamed_on_a_file(model, fleet):
    bug = patch.object(batches, 'read_footage', side_effect=ZeroDivisionError)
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

"""Footage, tables and models are known by their content."""

import os
import shutil
from pathlib import Path

import pytest

from hopmm import UserError
from hopmm.apis.model_loading import load_model
from hopmm.engine.fingerprints import fingerprint_of
from hopmm.labelling.corrections import Labels
from hopmm.media.archives import content_digests
from tests.helpers import needs_base, read_rows, write_rows
from tests.labelling.running import places, run
from tests.layouts import write_picture, write_video


def move_as_to_another_disk(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)  # with new times
    shutil.rmtree(source)


def test_moved_footage_keeps_its_answers_and_ids(model, fleet, asked, capsys):
    run(model)
    before = read_rows('l.jsonl')
    move_as_to_another_disk('fleet', 'archive/2026')
    assert run(model, footage='archive')[1:3] == (5, 0) and len(asked) == 5
    assert '3 file(s) or row(s) have moved' in capsys.readouterr().err
    moved = [row | {'file': row['file'].replace('fleet', 'archive/2026')} for row in before]
    assert read_rows('l.jsonl') == moved

    write_video(fleet / 'a.mp4', frames=20)  # where the first one was
    shutil.copy('archive/2026/c.JPG', fleet)
    assert run(model, footage=['fleet', 'archive'])[1:3] == (7, 2)
    assert read_rows('l.jsonl')[:5] == moved
    assert len({row['id'] for row in read_rows('l.jsonl')}) == 7
    assert run(model)[1:3] == (7, 0)


def test_content_counts_before_names(model, fleet):
    def ids():
        return {row['file'][6:]: row['id'] for row in read_rows('l.jsonl')}

    shutil.rmtree(fleet)
    for number in (1, 2, 3):
        write_picture(fleet / f'{number}.png', number)
    run(model)
    first = ids()
    os.replace('fleet/2.png', 'fleet/3.png')
    os.replace('fleet/1.png', 'fleet/2.png')
    assert run(model)[1:3] == (2, 0)
    assert ids() == {'2.png': first['1.png'], '3.png': first['2.png']}
    shutil.copytree('fleet', 'spare')
    assert run(model, footage='spare')[1:3] == (2, 0)


def test_corrections_follow_their_footage_and_no_other(model, fleet):
    run(model, footage='fleet/a.mp4')
    checked = [row | {'answer': 'Yes.', 'checked': 'x'} for row in read_rows('l.jsonl')]
    write_rows(Path('c.jsonl'), checked)
    os.rename('fleet/a.mp4', 'fleet/old.mp4')
    write_video(fleet / 'a.mp4', frames=101)
    for out in ('l.jsonl', 'new.jsonl'):
        run(model, out=out)
        rows = Labels(out, ['c.jsonl']).rows
        assert [Path(row.footage.video).name for row in rows if row.is_checked] == ['old.mp4'] * 3


def test_a_file_that_moved_and_changed_is_new(model, fleet):
    run(model, footage='fleet/c.JPG')
    os.remove('fleet/c.JPG')
    assert run(model, footage=write_picture(fleet / 'd.JPG', 9))[1:3] == (2, 1)


def test_a_table_may_move_with_its_footage(model, fleet):
    (fleet / 't.csv').write_text('file,start,end\na.mp4,0,2\na.mp4,2,4\nc.JPG,,')
    run(model, footage='fleet/t.csv')
    move_as_to_another_disk('fleet', 'moved')
    assert run(model, footage='moved/t.csv')[1:3] == (3, 0)
    assert places()[:2] == [('moved/a.mp4', 0, 2), ('moved/a.mp4', 2, 4)]
    Path('moved/other.csv').write_text('file\nc.JPG')
    with pytest.raises(UserError, match='begun with another input'):
        run(model, footage='moved/other.csv')


@needs_base
def test_a_models_folder_may_move_but_not_change(fleet, base_folder, monkeypatch):
    shutil.copytree(base_folder('llava'), 'vlm')
    with monkeypatch.context() as released:
        by_path = lambda model, settings: fingerprint_of(model, settings, True)  # noqa: E731
        released.setattr('hopmm.labelling.job.fingerprint_of', by_path)
        run('vlm', footage='fleet/c.JPG')
    assert run('vlm', footage='fleet/c.JPG')[1:3] == (1, 0)
    move_as_to_another_disk('vlm', 'renamed')
    assert run('renamed', footage='fleet/c.JPG')[1:3] == (1, 0)
    template = Path('renamed/chat_template.jinja')
    template.write_text('Be brief. ' + template.read_text())
    with pytest.raises(UserError, match='begun with another model'):
        run('renamed', footage='fleet/c.JPG')


def test_an_export_has_one_fingerprint_wherever_it_is(model, fleet):
    from hopmm.cli import main

    assert main(['export', '--model', str(model), '--out', 'first']) == 0
    shutil.copytree('first', 'second')
    loaded = map(load_model, ('first', 'second'))
    assert len({fingerprint_of(built, cfg['model']) for built, cfg in loaded}) == 1


def test_a_linked_output_stays_a_link(model, fleet):
    Path('disk').mkdir()
    os.symlink('disk/labels.jsonl', 'l.jsonl')
    run(model)
    assert run(model, 'Stop?').rows == 10
    assert os.path.islink('l.jsonl') and len(read_rows('disk/labels.jsonl')) == 10


@pytest.mark.parametrize(('size', 'place'), [(2**24, 12_345_678), (2**25, 0), (2**25 + 7, -1)])
def test_a_digest_sees_any_byte_of_a_small_file_and_both_ends_of_a_large_one(tmp_path, size, place):
    (tmp_path / 'a').write_bytes(content := bytearray(size))
    content[place] = 1
    (tmp_path / 'b').write_bytes(content)
    digests = content_digests(str(tmp_path / name) for name in 'abc')
    assert len(set(digests.values())) == 3 and digests[str(tmp_path / 'c')] is None

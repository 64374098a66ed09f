"""One writer for each work folder, predictions file and export."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from hopmm.errors import HopmmWarning, UserError
from hopmm.utils import files
from hopmm.utils.files import atomic_path, locked_folder, locked_output, write_text
from tests.cli.test_commands import arguments
from tests.helpers import HOP, ROOT, error_of

HOLD = """
import pathlib, sys
from hopmm.utils.files import locked_output
with locked_output(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(files, '_GRACE_SECONDS', 0)


def test_the_holder_is_named_under_any_path_and_a_killed_one_blocks_nothing(tmp_path):
    out, link = tmp_path / 'out.jsonl', tmp_path / 'link.jsonl'
    link.symlink_to(out)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, '-c', HOLD, out], cwd=ROOT, **pipes) as first:
        first.stdout.readline()
        for path in (out, link):
            with pytest.raises(UserError, match=f'process {first.pid} on'), locked_output(path):
                pass
        first.kill()
    with locked_output(out):
        pass
    assert list(tmp_path.iterdir()) == [link]


def test_two_atomic_writes_do_not_share_a_draft(tmp_path):
    with atomic_path(tmp_path / 'a') as draft:
        draft.write_text('first')
        with pytest.raises(UserError, match='is being written'):
            write_text(tmp_path / 'a', 'second')
    assert [path.read_text() for path in tmp_path.iterdir()] == ['first']


def test_a_disk_without_locks_is_still_written(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, 'No locks available')

    monkeypatch.setattr(fcntl, 'flock', unsupported)
    with pytest.warns(HopmmWarning, match='no file locks'):
        write_text(tmp_path / 'a', 'text')
    assert [path.read_text() for path in tmp_path.iterdir()] == ['text']


@pytest.mark.parametrize('case', ['train', 'resume', 'out', 'report', 'export', 'quantize'])
def test_a_second_run_is_refused_before_it_writes(case, toy_table, tmp_path, capsys):
    if case == 'quantize':
        pytest.importorskip('torchao')
    place = tmp_path / 'place'
    testing = arguments(toy_table, tmp_path / 'logs')
    lock, *command = {
        'train': [locked_folder, 'train', HOP, *arguments(toy_table, place)],
        'resume': [locked_folder, 'train', HOP, '--resume', *arguments(toy_table, place)],
        'out': [locked_output, 'test', HOP, '--pretrained', '--out', place, *testing],
        'report': [locked_output, 'test', HOP, '--pretrained', '--report', place, *testing],
        'export': [locked_output, 'export', '--model', HOP, '--out', place],
        'quantize': [
            locked_output,
            'quantize',
            '--model',
            HOP,
            '--data',
            toy_table,
            '--out',
            place,
        ],
    }[case]
    with lock(place):
        assert f'{place} is being written by process {os.getpid()} ' in error_of(capsys, *command)
    assert not [path for path in tmp_path.rglob('*') if path.is_file()]

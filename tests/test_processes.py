"""Small real processes, without torch, that lose their parent or their output, or get Ctrl-C."""

import os
import signal
import subprocess
import sys
import time
from argparse import Namespace

import pytest

from hopmm.cli import run_command
from tests.helpers import ROOT

COMMAND = """
import argparse, sys, time
from hopmm.cli import run_command
sys.exit(run_command(argparse.Namespace(run=lambda _: print(flush=True) or time.sleep(600))))
"""
PARENT = f"""
import os, subprocess, sys
from hopmm.utils.processes import tied_to_this_process
subprocess.run([sys.executable, '-c', {COMMAND!r}], env=os.environ | tied_to_this_process())
"""
STUCK = """
import time
from hopmm.utils.processes import exiting_at_second_ctrl_c
import signal
signal.signal(signal.SIGINT, lambda *_: print('noted', flush=True))
with exiting_at_second_ctrl_c():
    print(flush=True)
    time.sleep(600)
"""


def hopmm(*words, **streams):
    env = {key: value for key, value in os.environ.items() if key != 'PYTHONUNBUFFERED'}
    command = [sys.executable, '-m', 'hopmm.cli', *map(str, words)]
    return subprocess.run(command, cwd=ROOT, env=env, text=True, timeout=300, **streams)


def test_a_command_ends_with_the_parent_that_it_is_tied_to():
    with subprocess.Popen([sys.executable, '-c', PARENT], cwd=ROOT, stderr=subprocess.PIPE) as top:
        top.stderr.readline()
        top.kill()
        top.communicate(timeout=120)  # the pipe stays open for as long as the child lives


def test_only_a_second_ctrl_c_leaves():
    with subprocess.Popen([sys.executable, '-c', STUCK], cwd=ROOT, stdout=subprocess.PIPE) as stuck:
        stuck.stdout.readline()
        stuck.send_signal(signal.SIGINT)
        assert stuck.stdout.readline() == b'noted\n'
        time.sleep(1)
        assert stuck.poll() is None
        stuck.send_signal(signal.SIGINT)
        assert stuck.wait(120) == 130


@pytest.mark.parametrize(('word', 'status'), [('list', 141), ('--help', 0)])
def test_a_closed_pipe_is_a_quiet_end(word, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, 'wb') as closed:
        done = hopmm(word, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (status, '')


def test_another_broken_pipe_is_still_a_fault():
    def run(_):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        run_command(Namespace(run=run))


@pytest.mark.skipif(not os.path.exists('/dev/full'), reason='needs /dev/full')
def test_results_on_a_full_disk():
    with open('/dev/full', 'wb') as full:
        done = hopmm('list', stdout=full, stderr=subprocess.PIPE)
        assert hopmm('list', stdout=full, stderr=full).returncode == done.returncode == 2
    assert done.stderr == 'hopmm: error: cannot write to stdout: No space left on device\n'

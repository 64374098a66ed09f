"""The report's arithmetic, its account of every job, and a rehearsal of it on tiny models."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpu_report
from benchmarking import gpu_jobs
from benchmarking.gpu_jobs import CARD, COMPILED_DECODING, DECODING, JOBS, Job
from benchmarking.gpu_measuring import (
    FlopCount,
    busy_seconds,
    check_fit,
    union_length,
    weights_read_per_token,
)
from benchmarking.gpu_page import render
from benchmarking.true_size import without_weights
from hopmm.analysis.hollow import build_hollow
from hopmm.config.loading import load_config

CUDA = torch.device('cuda', 0)
RECIPES = [job for job in JOBS if job.kind == 'recipe']


def row_of(page, section, job):
    lines = page.partition(f'## {section}')[2].partition('\n## ')[0].splitlines()
    (line,) = (line for line in lines if line.startswith(f'| {job.title} |'))
    return [cell.strip() for cell in line.split('|')[2:-1]]


@given(st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 12))))
def test_the_union_covers_each_moment_once(spans):
    moments = {start + offset for start, length in spans for offset in range(length)}
    assert union_length((start, start + length) for start, length in spans) == len(moments)


def test_only_kernels_make_the_card_busy():
    trace = """{"traceEvents": [
        {"ph": "M", "name": "process_name", "ts": 0},
        {"cat": "gpu_user_annotation", "ts": 0, "dur": 900},
        {"cat": "cuda_runtime", "ts": 0, "dur": 50},
        {"cat": "gpu_memcpy", "ts": 50, "dur": 50},
        {"cat": "kernel", "ts": 100, "dur": 30},
        {"cat": "kernel", "ts": 120, "dur": 20},
        {"cat": "ac2g", "ts": 120},
        {"cat": "kernel", "ts": 500, "dur": 2.5}]}"""

    def export(path):
        with open(path, 'w') as file:
            file.write(trace)

    assert busy_seconds(SimpleNamespace(export_chrome_trace=export), CUDA) == 42.5e-6


@pytest.mark.parametrize('four_bit', [False, True])
def test_a_frozen_layer_costs_two_products(four_bit):
    layer = torch.nn.Linear(64, 128, bias=False).requires_grad_(False)
    if four_bit:
        layer = pytest.importorskip('bitsandbytes').nn.LinearNF4(64, 128, bias=False).to('cpu')
    with FlopCount() as flops:
        layer(torch.ones(3, 5, 64, requires_grad=True)).sum().backward()
    assert flops.total == 2 * (2 * 15 * 64 * 128)


def test_a_7b_token_reads_all_but_the_input_embeddings():
    hollow = build_hollow(without_weights(load_config(DECODING.arguments['config']).model))
    layer = 4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096
    assert weights_read_per_token(hollow.llm.lm.model) == 32 * layer + 4096 + 32064 * 4096


def test_jobs_that_all_run_out_of_time_keep_to_the_budget():
    left, weights = 570, [job.weight for job in JOBS]
    for number in range(len(weights)):
        left -= gpu_report.time_limit(left, weights[number:])
    assert left == 0
    assert gpu_report.time_limit(600, [1, 9]) == 120


def test_shares_are_set_against_the_cards_own_peaks_and_the_goals():
    token = dict(token_bytes=14e9, peer_token_seconds=0.04)
    step = dict(samples=2, frames=5, batch_size=1, step_seconds=2, profiled_seconds=2.5)
    step |= dict(busy_seconds=2.3, flops=80e12, estimate=10e9, allocated=8e9, reserved=9e9)
    results = {
        CARD: dict(bandwidth=1e12, matmul_peak=100e12),
        DECODING: dict(token, token_seconds=0.028),
        COMPILED_DECODING: dict(token, token_seconds=0.0175),
        RECIPES[0]: step,
        RECIPES[1]: dict(step, step_seconds=4),
    }
    page = render(JOBS, results, False, 1)
    assert row_of(page, '7B', DECODING)[2:5] == ['500.0', '50.0%', '**missed**']
    assert row_of(page, '7B', COMPILED_DECODING)[2:5] == ['800.0', '80.0%', 'met']
    assert row_of(page, 'Training', RECIPES[0])[3:7] == ['92.0%', 'met', '40', '40.0%']
    assert row_of(page, 'Training', RECIPES[1])[3:5] == ['57.5%', '**missed**']
    assert row_of(page, 'Memory', RECIPES[0])[1:5] == ['10.00', '8.00', '9.00', '-10%']
    assert row_of(page, 'Memory', RECIPES[2]) == ['-'] * 5 + ['Not run: not reached']


def test_what_does_not_fit_is_listed_with_its_estimate(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'mem_get_info', lambda device: (23e9, 24e9))
    figures = {}
    assert check_fit(figures.update, CUDA, 22e9) and not check_fit(figures.update, CUDA, 160e9)
    row = row_of(render(JOBS, {RECIPES[0]: figures}, False, 1), 'Memory', RECIPES[0])
    assert row[1] == '160.00' and 'does not fit' in row[-1]


STAND_IN = """
import json, os, sys, time
arguments = json.loads(sys.argv[2])
figures = {'device': 'cpu', 'estimate': 3e9, 'seen': os.environ['CUDA_VISIBLE_DEVICES']}
open(sys.argv[3], 'w').write(json.dumps(figures))
print('last words')
exec(arguments.get('then', ''))
"""


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(gpu_report, '_WORKER', [sys.executable, '-c', STAND_IN])


def test_a_jobs_failure_is_a_line_and_the_next_job_runs(stand_in, monkeypatch, tmp_path):
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '3,1')
    out = tmp_path / 'report.md'
    ends = {
        'crashed with status 3': 'sys.exit(3)',
        "the host's memory": 'os.kill(os.getpid(), 9)',
        '': f'assert "status 3" in open({str(out)!r}).read()',
    }
    jobs = [Job('recipe', f'job {n}', 1, {'then': code}) for n, code in enumerate(ends.values())]
    absent = Job('recipe', 'absent', 1, needs=('no_such_toolbox',))
    results = gpu_report.write_report(out, 600, True, [absent, *jobs])
    page = out.read_text()
    for job, reason in zip(jobs, ends, strict=True):
        row = row_of(page, 'Memory', job)
        assert row[1] == '3.00' and reason in row[-1] and bool(reason) == bool(row[-1])
    assert row_of(page, 'Memory', absent)[-1] == 'Not run: needs no_such_toolbox'
    assert page.count('last words') == 2 and results[jobs[-1]]['seen'] == '3'


def test_a_slow_job_is_stopped_and_a_late_one_is_not_started(stand_in, monkeypatch):
    slow = Job('recipe', 'slow', 1, {'then': 'time.sleep(600)'})
    assert 'no time was left' in gpu_report.run_job(slow, 1, True)['failed']
    monkeypatch.setattr(gpu_report, '_LEAST_SECONDS', 0)
    assert 'stopped at its limit' in gpu_report.run_job(slow, 0.2, True)['failed']


@pytest.mark.slow
def test_the_command_refuses_a_cpu_in_one_line_and_leaves_an_earlier_report(tmp_path):
    (out := tmp_path / 'gpu-report.md').write_text('earlier')
    command, env = [sys.executable, gpu_report.__file__], {**os.environ, 'CUDA_VISIBLE_DEVICES': ''}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, out.read_text()) == (2, '', 'earlier')
    assert done.stderr.splitlines()[-1].startswith('hopmm: error: found no GPU (PyTorch sees none)')


@pytest.mark.slow
def test_the_rehearsal_fills_every_section(tmp_path, monkeypatch):
    def run_job(job, limit, tiny, in_a_process=gpu_report.run_job):
        """Spares most jobs a process's imports."""
        if job.kind == 'cuda_tests':
            return in_a_process(job, limit, tiny)
        saved = tmp_path / 'figures.json'
        gpu_jobs.main(job.kind, json.dumps({**job.arguments, 'tiny': tiny}), saved)
        return json.loads(saved.read_bytes())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_report, 'run_job', run_job)
    alike = ('lora_qwen3-vl-2b_custom', 'hop_llava-1.5-7b_lingoqa')  # their code runs in others
    jobs = [j for j in JOBS if j.arguments.get('config') not in alike and 'xtuner' not in j.needs]
    results = gpu_report.write_report(out := tmp_path / 'report.md', 3600, True, jobs)
    page = out.read_text()
    assert '0 failed, 0 skipped' in page and '| - |' not in page, page
    tests = results[jobs[1]]['tests']
    assert 'tests/models/test_hop.py::test_a_gpu_gives_the_cpus_logits[small]' in tests
    assert set(tests.values()) == {'passed' if torch.cuda.is_available() else 'skipped'}
    for job, figures in results.items():
        assert all(value > 0 for value in figures.values() if isinstance(value, int | float))
        if job.kind == 'recipe':
            assert figures['busy_seconds'] <= figures['profiled_seconds']

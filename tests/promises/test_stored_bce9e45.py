"""What bce9e45 stored must open today, with the prompt, wording and frames that it had then."""

import csv
import json
from functools import cache
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm.models import HoP
from tests.evaluation.stand_in import judge_endpoint
from tests.helpers import needs_base, output_of, read_rows, write_rows
from tests.promises.releases import assert_holds, stored_by
from tests.promises.store_bce9e45 import (
    HEADS,
    MODELS,
    SCORE,
    TEST_QWEN,
    TEST_WITH_CHOICES,
    answers_of,
    label_command,
)

pytestmark = [pytest.mark.slow, needs_base]
answers_today = cache(answers_of)


@pytest.fixture(scope='module')
def judge(tmp_path_factory):
    """It listens throughout, so both versions meet it at the same address."""
    with judge_endpoint(tmp_path_factory.mktemp('marks')) as server:
        server.reply = lambda case: str(len(json.dumps(case)) % 100)
        yield server


@pytest.fixture(scope='module')
def stored(judge, tmp_path_factory):
    return stored_by('bce9e45', tmp_path_factory, *judge.flags)


@pytest.fixture(autouse=True)
def expected(stored, monkeypatch):
    monkeypatch.chdir(stored)
    monkeypatch.setenv('HOPMM_DATA', str(stored / 'data'))
    return json.loads(Path('expected.json').read_bytes())


@pytest.fixture
def answered(monkeypatch):
    """The samples that a model is given."""
    given, forward = [], HoP.forward

    def spy(model, samples, **options):
        given.extend(samples)
        return forward(model, samples, **options)

    monkeypatch.setattr(HoP, 'forward', spy)
    return given


@pytest.mark.parametrize('kind', ['free', 'choices'])
@pytest.mark.parametrize('model', MODELS)
def test_a_model_gives_the_same_answers(model, kind, expected):
    on_the_image, on_the_video = expected[model][kind]
    assert abs(on_the_image['log_prob'] - on_the_video['log_prob']) > 1e-3  # the frames matter
    assert_holds(answers_today(model)[kind], expected[model][kind])


@pytest.mark.parametrize('head', HEADS)
def test_a_head_gets_the_same_scores(head, expected, capsys):
    scores = json.loads(output_of(capsys, 'test', f'{head}.py', head, '--tiny'))
    assert expected[head]
    assert_holds(scores, expected[head])


def test_a_stopped_run_resumes_to_the_same_weights(capsys):
    assert Path('stopped/best').is_dir() and not Path('stopped/iter_6').exists()
    output_of(capsys, 'train', 'custom.py', '--work-dir', 'stopped', '--resume')
    assert_close(*(load_file(f'{run}/iter_6/model.safetensors') for run in ('stopped', 'custom')))
    assert Path('stopped/best/model.safetensors').is_file()


def test_a_qwen3_vl_run_stays_on_its_parts_though_its_config_now_has_a_base(answered, capsys):
    output_of(capsys, *TEST_QWEN, '--allow-leakage')
    assert not answered
    resume = ['--work-dir', 'qwen_again', '--resume', 'qwen/iter_1']
    output_of(capsys, 'train', 'qwen.py', '--tiny', '--no-validate', *resume)
    assert_close(*(load_file(f'{run}/iter_2/model.safetensors') for run in ('qwen', 'qwen_again')))


@pytest.mark.parametrize('kept', [6, 2])
def test_predictions_with_choices_are_not_answered_again(kept, answered, capsys):
    rows = read_rows('chosen.jsonl')
    out = write_rows(Path(f'first_{kept}.jsonl'), rows[:kept])
    output_of(capsys, *TEST_WITH_CHOICES, out)
    assert len(answered) == 6 - kept
    keys = ['id', 'answer', 'log_prob', 'probabilities']
    assert_holds(read_rows(out), [{key: row[key] for key in keys} for row in rows])


def labels_in(path):
    """The cells that hold a model's work. The others may change with the format."""
    texts = ['id', 'file', 'start', 'end', 'question', 'answer']
    with open(path, encoding='utf-8-sig', newline='') as file:
        return [
            {key: row[key] for key in texts}
            | {key: float(row[key]) for key in row if key.startswith(('confidence', 'p_'))}
            for row in csv.DictReader(file)
        ]


@pytest.mark.parametrize('job', ['choices', 'free'])
def test_a_finished_label_job_has_nothing_to_do(job, answered, capsys):
    output_of(capsys, *label_command(job, f'{job}.csv'))
    assert not answered
    assert_holds(labels_in(f'{job}.csv'), labels_in(f'{job}_expected.csv'))


@pytest.mark.parametrize('job', ['choices', 'free'])
def test_a_stopped_label_job_does_only_the_rest(job, answered, capsys):
    whole = labels_in(f'{job}_expected.csv')
    output_of(capsys, *label_command(job, f'{job}_cut.csv'))
    assert 0 < len(answered) < len(whole) == 6
    assert_holds(labels_in(f'{job}_cut.csv'), whole)


def test_a_pretrained_models_label_job_never_mixes_two_prompts(capsys):
    """Such a model stores no prompt, so the job may keep its own or start again with today's."""
    for out in ('pretrained_cut.csv', 'pretrained_today.csv'):
        output_of(capsys, *label_command('pretrained', out))
    resumed, then, today = (
        [row['p_Yes.'] for row in labels_in(f'pretrained_{name}.csv')]
        for name in ('cut', 'expected', 'today')
    )
    assert resumed in (pytest.approx(then, abs=1e-4), pytest.approx(today, abs=1e-4))


def test_a_judges_marks_are_not_requested_again(judge, expected, capsys):
    requests = len(judge.requests)
    scores = json.loads(output_of(capsys, *SCORE, *judge.flags))
    assert len(judge.requests) == requests > 0
    assert scores['metrics']['llm_judge']['value'] == pytest.approx(
        expected['judged']['metrics']['llm_judge']['value']
    )

import json

import pytest

from hopmm import UserError
from hopmm.evaluation.benchmarks import read_team
from tests.helpers import error_of, output_of
from tests.layouts import TEAM, write_json


@pytest.fixture
def command(toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / 'team.json', TEAM)
    validation = toy_data / 'drivelm' / 'v1_1_val_nus_q_only.json'
    return [
        *('test', 'smolvlm-256m_drivelm-sample', '--tiny', '--pretrained', '--out', 'output.json'),
        *('--submission', 'submission.json', '--team', 'team.json', '--cfg-options'),
        *('model.max_new_tokens=3', 'test_dataloader.num_workers=0', 'precision=fp32'),
        f'test_dataloader.dataset.ann_file={validation}',
    ]


def test_one_command_gives_both_files_with_every_id(command, tmp_path, capsys):
    output_of(capsys, *command)
    output, submission = (
        json.loads((tmp_path / name).read_text('ascii'))
        for name in ('output.json', 'submission.json')
    )
    results = submission.pop('results')
    assert submission == TEAM
    assert [row['id'] for row in results] == [f's_f{f}_{n}' for f in range(2) for n in range(6)]
    assert results == [{key: row[key] for key in ('id', 'question', 'answer')} for row in output]
    assert results[9] == {'id': 's_f1_3', 'question': '', 'answer': ''}

    write_json(tmp_path / 'team.json', TEAM | {'authors': 'B. Author'})
    output_of(capsys, *command)
    again = json.loads((tmp_path / 'submission.json').read_text())
    assert (again['authors'], again['results']) == (['B. Author'], results)


def test_a_submission_that_would_lack_something_is_refused(command, tmp_path, capsys):
    assert 'indices: a submission must' in error_of(
        capsys, *command, 'test_dataloader.dataset.indices=3'
    )
    assert 'one of the inputs' in error_of(capsys, *command, '--submission', 'team.json')
    without_team = [word for word in command if word not in ('--team', 'team.json')]
    assert 'needs all of' in error_of(capsys, *without_team)
    assert not (tmp_path / 'output.json').exists()


@pytest.mark.parametrize(
    ('team', 'message'),
    [
        (TEAM | {'email': ''}, '"email" is empty'),
        (TEAM | {'authors': []}, '"authors" is missing'),
        (TEAM | {'e-mail': 'x'}, 'unknown key'),
        ([TEAM, TEAM], 'has 2 rows'),
    ],
)
def test_a_fault_of_the_team_file_is_named(team, message, tmp_path):
    with pytest.raises(UserError, match=f'team.json.*{message}'):
        read_team(write_json(tmp_path / 'team.json', team))

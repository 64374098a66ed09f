import re
import sys

import pytest

from hopmm import UserError
from hopmm.datasets.toy import write_toy_table
from hopmm.readers import read_records
from tests.helpers import run_program
from tools.quickstart import BUDGETS, choose_rows, quickstart


@pytest.mark.slow
def test_the_tiny_model_learns_the_toy_scenes(tmp_path):
    done = run_program(
        sys.executable, 'tools/quickstart.py', '--model', 'tiny', '--work-dir', tmp_path
    )
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r'([\d.]+)%', done.stdout))
    assert before < 10 and after > 90


def test_a_users_table_is_split_by_clip_within_the_budget(tmp_path):
    records = read_records(write_toy_table(tmp_path, 'mine', scenes=40))
    train, test = choose_rows(records, BUDGETS['small'], is_toy=False)
    train_clips, test_clips = ({records[row].clip for row in rows} for rows in (train, test))
    assert (len(train_clips), len(test_clips), train_clips & test_clips) == (16, 8, set())
    with pytest.raises(UserError, match='more footage'):
        choose_rows(records[:3], BUDGETS['small'], is_toy=False)


def test_a_failed_download_names_the_way_without_one(toy_table, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError('no network')

    monkeypatch.setattr('transformers.AutoConfig.from_pretrained', offline)
    with pytest.raises(UserError, match=r'cannot download .*SmolVLM.*make quickstart MODEL=tiny'):
        quickstart('small', toy_table, tmp_path)

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopmm import UserError
from hopmm.config.loading import load_config
from hopmm.config.migrations import keep_defaults_of_format
from hopmm.datasets.balancing import balance_corrections
from hopmm.datasets.building import build_dataset
from hopmm.datasets.dataset import records_of
from tests.helpers import record, write_rows
from tests.labelling.running import YES_NO, output_rows
from tests.layouts import write_video

LABELLED = {'labelled_by': 'model-labelled by m', 'choices': YES_NO}


def corrections(pairs, fields=LABELLED):
    return [
        record(number, answer, fields=fields)._replace(question=question)
        for number, (question, answer) in enumerate(pairs)
    ]


@given(
    st.lists(st.tuples(st.sampled_from('AB'), st.sampled_from(['Yes.', 'no', 'No.'])), min_size=5)
)
@settings(derandomize=True)
def test_each_question_has_its_answers_equally_often_or_is_left_out(pairs):
    pairs = pairs + [('A', 'No.'), ('B', 'No.')] * 2
    rows, one_sided, left_out = balance_corrections(corrections(pairs))
    assert one_sided == {question: 'No.' for question in 'AB' if (question, 'Yes.') not in pairs}
    kept = {row for row, (question, _) in enumerate(pairs) if question not in one_sided}
    assert set(rows) == kept and left_out == len(pairs) - len(kept)
    counts = Counter((pairs[row][0], pairs[row][1] == 'Yes.') for row in rows)
    assert all(counts[question, True] == counts[question, False] for question in 'AB')


def test_lone_questions_count_as_one_and_other_rows_are_left_alone():
    lone = [('A', 'No.'), ('B', 'No.'), ('C', 'Yes.')]
    assert balance_corrections(corrections(lone)).rows == [0, 1, 2, 2]
    assert balance_corrections(corrections(lone, {'choices': YES_NO})).rows == [0, 1, 2]
    free = [('A', 'No, it is dry.'), ('A', 'no'), ('A', 'Yes.'), ('B', 'A bus.'), ('B', 'A bus.')]
    assert balance_corrections(corrections(free, LABELLED | {'choices': None})).rows == [
        0,
        1,
        2,
        2,
        3,
        4,
    ]


def test_only_new_training_on_checked_rows_is_balanced(tmp_path):
    write_video(tmp_path / 'a.mp4')
    rows = [row | {'checked': 'x'} for row in output_rows([0.1, 0.1, 0.1, 0.9])]

    def answers(stage, version=None, **options):
        table = dict(type='QADataset', ann_file=str(write_rows(tmp_path / 'c.jsonl', rows)))
        cfg = load_config('custom')
        cfg[f'{stage}_dataloader'].dataset = table | options
        keep_defaults_of_format(version, cfg)
        return ''.join(each.references[0][0] for each in records_of(build_dataset(cfg, stage)))

    assert answers('train') == 'NNNYYY'
    assert answers('val') == answers('train', model_labels=True) == answers('train', 2) == 'NNNY'
    del rows[-1]
    with pytest.raises(UserError, match=r"c.jsonl: .*'Go\?' \(No.\); check some windows"):
        answers('train')
    assert answers('train', balance=False) == 'NNN'

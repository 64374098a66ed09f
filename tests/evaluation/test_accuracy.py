import sys

import pytest

from hopmm.evaluation import Scorer, accuracy, is_correct
from tests.helpers import record, run_program


@pytest.mark.parametrize(
    ('answer', 'reference', 'expected'),
    [
        (' yes ', 'Yes.', True),
        ('NO!', 'No.', True),
        ('Yes, there is.', 'Yes.', True),
        ('**No**: the road is clear', 'no', True),
        ('No, there is not.', 'Yes.', False),
        ('Not yes.', 'Yes.', False),
        ('Nothing.', 'No.', False),
        ('No-entry sign.', 'No.', False),
        ('Yes/No', 'Yes.', False),
        ('Red, I think.', 'Red.', False),
        ('', 'No.', False),
        ('1.5', '15', False),
        ('50%', '50', False),
    ],
)
def test_an_answer_matches_whole_or_by_its_leading_yes_or_no(answer, reference, expected):
    assert is_correct(answer, [reference]) == expected


def test_any_reference_counts():
    assert accuracy(['two', 'red', 'No', 'x'], [['2', 'Two.'], ['Green'], ['no'], ['x']]) == 75


def test_a_choice_must_match_whole():
    records = [record(0, 'No.', fields={'Choices': 'No.; No entry.'}), record(1, 'No.')]
    assert Scorer(records)(['No entry.'] * 2).correct == [False, True]


def test_sentences_are_scored_by_their_shared_words():
    references = ['A cyclist is crossing.', '前方有行人', 'Yes.']
    records = [record(n, text) for n, text in enumerate(references)]
    scores = Scorer(records)(['The cyclist, is near us', '有行人', 'Yes, there is.']).metrics
    assert list(scores) == ['token_f1', 'accuracy']
    f1s = [2 * p * r / (p + r) for p, r in [(2 / 5, 2 / 4), (3 / 3, 3 / 5), (1, 1)]]
    assert scores['token_f1'].value == pytest.approx(100 * sum(f1s) / 3)
    assert list(Scorer(records[2:]).metrics) == ['accuracy']


def test_the_opposite_sentence_does_not_beat_the_right_word():
    scorer = Scorer([record(0, 'Yes, there is a car ahead.')])
    wrong, right = (scorer([a]).metrics['token_f1'] for a in ('No, there is no car ahead.', 'Yes.'))
    assert right.value > wrong.value == 0


def test_scoring_and_help_do_not_import_torch():
    code = 'import sys, hopmm.cli, hopmm.evaluation; sys.exit("torch" in sys.modules)'
    assert run_program(sys.executable, '-c', code).returncode == 0

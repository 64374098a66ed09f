import sys

import pytest

from hopmm.evaluation import accuracy, is_correct
from tests.helpers import run_program


@pytest.mark.parametrize(
    ('answer', 'reference', 'expected'),
    [
        (' yes ', 'Yes.', True),
        ('NO!', 'No.', True),
        ('Yes, there is.', 'Yes.', False),
        ('', 'No.', False),
        ('1.5', '15', False),
        ('50%', '50', False),
    ],
)
def test_only_case_outer_spaces_and_final_punctuation_are_ignored(answer, reference, expected):
    assert is_correct(answer, [reference]) == expected


def test_any_reference_counts():
    assert accuracy(['two', 'red', 'No', 'x'], [['2', 'Two.'], ['Green'], ['no'], ['x']]) == 75


def test_scoring_and_help_do_not_import_torch():
    code = 'import sys, hopmm.cli, hopmm.evaluation; sys.exit("torch" in sys.modules)'
    assert run_program(sys.executable, '-c', code).returncode == 0

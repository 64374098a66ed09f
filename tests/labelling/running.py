"""Runs `hopmm label` on the `fleet` fixture, and reads its output."""

import pytest

from hopmm.apis.label import label
from tests.helpers import read_rows

YES_NO = ['Yes.', 'No.']


def run(model, questions='Go?', out='l.jsonl', footage='fleet', **options):
    options = {'choices': YES_NO, 'workers': 0, **options}
    return label(footage, questions, model=model, out=out, **options)


def command(model, *more, out='l.jsonl', footage='fleet'):
    return [
        'label',
        footage,
        '-q',
        'Go?',
        '--choices',
        *YES_NO,
        '--model',
        model,
        '--out',
        out,
        *more,
    ]


def places(path='l.jsonl'):
    return [(row['file'], row['start'], row['end']) for row in read_rows(path)]


def assert_same_rows(path, other):
    for row, expected in zip(read_rows(path), read_rows(other), strict=True):
        assert row.pop('choices') == expected.pop('choices')
        assert row == pytest.approx(expected, abs=1e-4)


def output_rows(shares, file='a.mp4', question='Go?'):
    """Rows as `hopmm label` writes them, for four-second windows with these shares of "Yes."."""
    return [
        dict(file=file, start=4 * n, end=4 * n + 4, question=question, answer=YES_NO[p < 0.5])
        | {'confidence': max(p, 1 - p), 'checked': '', 'p_Yes.': p, 'p_No.': 1 - p}
        | dict(choices=YES_NO, model_answer=YES_NO[p < 0.5], format_version=2)
        | dict(id=f'{file} {n}{question * (question != "Go?")}', labelled_by='model-labelled by m')
        for n, p in enumerate(shares)
    ]

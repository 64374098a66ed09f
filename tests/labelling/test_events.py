"""Events, corrections and the review's queue, from tables that stand for outputs."""

import csv
import os
import subprocess
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopmm import UserError
from hopmm.apis.search import search
from hopmm.labelling.corrections import Label, Labels
from hopmm.labelling.events import find_events
from hopmm.labelling.queue import review_queue
from hopmm.media import Footage
from hopmm.readers import read_records
from tests.helpers import error_of, output_of, read_rows, write_rows
from tests.labelling.running import YES_NO, command, output_rows, run


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spans(rows, **options):
    events = search(write_rows(Path('l.jsonl'), rows), **options)
    return [(event.start, event.end, event.answer) for event in events]


def test_neighbouring_yeses_are_one_event_with_their_peak_and_mean(capsys):
    rows = output_rows([0.1, 0.6, 0.9, 0.75, 0.4, 0.8]) + output_rows([0.7], file='b/c.mp4')
    write_rows(Path('l.jsonl'), rows[::-1])  # as a sorted sheet would be
    assert '3 events' in output_of(capsys, 'label', 'l.jsonl', '--events', 'found/e.csv')
    header, *events = csv.reader(Path('found/e.csv').read_text('utf-8-sig').splitlines())
    assert ' '.join(header[:7]) == 'file start end question answer peak_confidence mean_confidence'
    assert [row[:8] for row in events] == [
        ['../a.mp4', '4.0', '16.0', 'Go?', 'Yes.', '0.9', '0.75', '3'],
        ['../a.mp4', '20.0', '24.0', 'Go?', 'Yes.', '0.8', '0.8', '1'],
        ['../b/c.mp4', '0.0', '4.0', 'Go?', 'Yes.', '0.7', '0.7', '1'],
    ]
    with pytest.raises(UserError, match='model-labelled and unchecked'):
        read_records('found/e.csv', needs_files=False)


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        (dict(threshold=0.8), [(8, 12), (20, 24)]),
        (dict(threshold=0.3), [(4, 24)]),
        (dict(gap=3.9), [(4, 16), (20, 24)]),
        (dict(gap=4), [(4, 24)]),
        (dict(threshold=0.8, gap=8), [(8, 24)]),
    ],
)
def test_the_threshold_and_the_gap(options, expected):
    rows = output_rows([0.1, 0.6, 0.9, 0.75, 0.4, 0.8])
    assert spans(rows, **options) == [(*span, 'Yes.') for span in expected]


@given(st.lists(st.floats(0, 1), max_size=30), st.floats(0.01, 1))
@settings(derandomize=True)
def test_events_are_the_runs_over_the_threshold(shares, threshold):
    labels = [
        Label(str(n), Footage(video='a', start=n, end=n + 1), None, '?', 'No.', YES_NO, 1, p, False)
        for n, p in enumerate(shares)
    ]
    runs = [list(run) for is_on, run in groupby(shares, lambda p: p >= threshold) if is_on]
    events = find_events(labels, threshold, 0)
    assert [event.confidences for event in events] == runs
    assert [event.end - event.start for event in events] == list(map(len, runs))


def test_other_choices_and_free_answers_give_the_spans_of_each_answer():
    def rows(answers, **more):
        return [
            dict(id=str(n), file='a.mp4', start=n, end=n + 1, question='?', answer=answer, **more)
            | dict(confidence=0.5, model_answer=answer, checked='')
            for n, answer in enumerate(answers)
        ]

    lights = rows(['Red', 'Red', 'Green', 'Red', 'Unsure'], choices=['Red', 'Green'])
    assert spans(lights) == [(0, 2, 'Red'), (2, 3, 'Green'), (3, 4, 'Red')]
    assert spans(lights, gap=1) == [(0, 4, 'Red'), (2, 3, 'Green')]
    free = rows(['Yes, a bus.', 'yes', 'No.', 'No cars.', 'no cars'])
    assert spans(free) == [(0, 2, 'Yes.'), (3, 5, 'No cars.')]
    unscored = [row | {'confidence': None} for row in rows(['Yes.', 'No.'], choices=YES_NO)]
    assert spans(unscored) == [(0, 1, 'Yes.')]
    with pytest.raises(UserError, match='--threshold needs probabilities'):
        spans(unscored, threshold=0.5)


def test_corrections_count_and_no_gap_is_bridged_across_one():
    rows = output_rows([0.9, 0.9, 0.9, 0.1, 0.1])
    fixed = [rows[1] | {'answer': 'no'}, rows[3] | {'answer': 'yes'}, rows[4]]
    expected = [(0, 4, 'Yes.'), (8, 16, 'Yes.')]
    assert spans(rows, corrections=write_rows(Path('c.jsonl'), fixed), gap=20) == expected
    assert spans([rows[0], fixed[0], rows[2], *fixed[1:]], gap=20) == expected
    assert search('l.jsonl')[1].confidences == [0.9, 1]
    write_rows(Path('d.jsonl'), [rows[1] | {'checked': 'x'}])
    assert spans(rows, corrections=['c.jsonl', 'd.jsonl']) == [(0, 16, 'Yes.')]


def test_a_checked_window_is_cut_out_of_overlapping_ones_and_an_own_row_is_added():
    rows = [row | dict(start=n, end=n + 4) for n, row in enumerate(output_rows([0.9] * 9))]
    rows[4]['answer'] = 'No.'
    assert spans(rows) == [(0, 4, 'Yes.'), (8, 12, 'Yes.')]
    own = dict(file='a.mp4', start=12, end=20, question='Go?', answer='Yes.')
    own_table = write_rows(Path('sub.jsonl'), [own | {'file': os.path.abspath('a.mp4')}])
    assert spans([*rows, own])[1] == spans(rows, corrections=own_table)[1] == (8, 20, 'Yes.')


@pytest.mark.parametrize('suffix', ['csv', 'xlsx', 'parquet'])
def test_a_table_of_no_events_is_replaced(suffix):
    for share in (0.1, 0.1, 0.9, 0.1):
        assert len(spans(output_rows([share]), events=f'e.{suffix}')) == round(share)


def test_corrections_that_do_not_fit_are_named(capsys):
    rows = output_rows([0.9, 0.9])
    write_rows(Path('l.jsonl'), rows)
    words = 'label', 'l.jsonl', '--events', 'e.csv', '--corrections', 'c.jsonl'
    for change, message in [
        (dict(id='other'), 'same footage as c.jsonl, line 1'),
        (dict(question='Stop?'), 'same footage as c.jsonl, line 1'),
        (dict(start=1), 'same footage as c.jsonl, line 1'),
        (dict(answer='Yse'), "c.jsonl, line 1: the answer 'Yse' is none of its choices"),
    ]:
        write_rows(Path('c.jsonl'), [rows[0] | {'checked': 'x'} | change])
        assert message in error_of(capsys, *words)
    write_rows(Path('c.jsonl'), [rows[0] | {'checked': 'x', 'id': id} for id in ('a.mp4 0', 'z')])
    with pytest.warns(match='not used.*c.jsonl, line 2'):
        search('l.jsonl', corrections='c.jsonl')


@pytest.mark.parametrize(
    ('words', 'message'),
    [
        (['l.jsonl'], 'name the model'),
        (['.', '--events', 'e.csv'], 'name the model'),
        (['l.jsonl', '--events', 'l.jsonl'], 'one of the inputs'),
        (['l.jsonl', '--events', 't.jsonl'], 'is no table of events'),
        (['l.jsonl', '--events', 'e.txt'], 'ends in one of'),
        (['l.jsonl', '--events', 'e.csv', '--threshold', 80], '--threshold must be'),
        (['l.jsonl', '--events', 'e.csv', '--gap', -1], '--gap must be'),
        (['l.jsonl', '--gap', 1], 'go with --events'),
        (['t.jsonl', '--events', 'e.csv'], 'is no output of'),
        (['l.jsonl', '--model', 'custom'], '--out'),
    ],
)
def test_a_mistake_is_named(capsys, words, message):
    write_rows(Path('l.jsonl'), output_rows([0.9]))
    write_rows(Path('t.jsonl'), [dict(video='a.mp4', question='Go?')])
    assert message in error_of(capsys, 'label', *words)


@pytest.mark.parametrize('suffix', ['csv', 'xlsx', 'parquet'])
def test_labelling_writes_the_events_that_its_output_gives(model, fleet, capsys, suffix):
    flags = '--events', 'e.jsonl', '--threshold', 1e-6
    output_of(capsys, *command(model, '--workers', 0, *flags, out=f'l.{suffix}'))
    assert [(row['file'], row['end'], row['windows']) for row in read_rows('e.jsonl')] == [
        ('fleet/a.mp4', 10, 3),
        ('fleet/c.JPG', None, 1),
        ('fleet/van 2/B.MP4', 3, 1),
    ]


def test_searching_imports_no_torch(model, fleet):
    run(model)
    code = "main('label l.jsonl --events e.csv --report r.html'.split())"
    code = f"import sys; from hopmm.cli import main; {code}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, '-c', code], check=True)
    assert os.path.exists('r.html')


def test_the_queue_is_unsure_balanced_and_spread_from_its_start():
    unsure_no = [0.5 - n / 1e4 for n in range(1, 900)]
    rows = output_rows([*unsure_no, *(0.6 + n / 1e3 for n in range(300))])
    rows += output_rows([0.2, 0.3, 0.7, 0.8] * 50, file='b.mp4')
    rows += output_rows([0.01] * 20, question='Stop?')
    rows[0]['checked'] = 'x'
    queue = review_queue(Labels(write_rows(Path('l.jsonl'), rows)).rows)
    assert len({each.id for each in queue}) == 300 and rows[0]['id'] not in {x.id for x in queue}
    assert Counter(each.question for each in queue[:40]) == {'Go?': 20, 'Stop?': 20}
    own = [each for each in queue if each.question == 'Go?'][:40]
    assert Counter(each.answer for each in own) == {'Yes.': 20, 'No.': 20}
    assert 18 <= sum(each.footage.video.endswith('b.mp4') for each in own) <= 22
    assert own[0].id == rows[1]['id']
    assert max(each.confidence for each in own) == pytest.approx(0.899)

import json
import random

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from hopmm.evaluation import Scorer
from hopmm.evaluation.captions import tokenize_with_python
from hopmm.evaluation.drivelm import match_points
from hopmm.readers import read_records
from tests.evaluation.test_captions import needs_java
from tests.helpers import error_of, output_of, write_rows
from tests.layouts import write_drivelm, write_json
from tests.pretrained import real_data

# From the official script, with a judge that always says 50.
OFFICIAL = {
    'output.json': (0, 25.0, 0.198785, 0.000002, 0.184217, 0.001723, 0.267451),
    'output_moved.json': (0.55, 58.333333, 0.943820, 0.864875, 0.944149, 4.296887, 0.578465),
}


@pytest.fixture
def references(tmp_path):
    return write_drivelm(tmp_path, frames=3)


@pytest.fixture
def answers(references):
    return {record.id: record.references[0] for record in read_records(references)}


@pytest.fixture
def score(references, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv('PATH', '')  # without Java, which is slow to start

    def run(answers, *flags, table=references):
        rows = [{'id': name, 'answer': answer} for name, answer in answers.items()]
        command = ['score', write_rows(tmp_path / 'p.jsonl', rows), '--references', table]
        return json.loads(output_of(capsys, *command, *flags, '--json'))

    return run


def values(result):
    return {name: estimate['value'] for name, estimate in result['metrics'].items()}


@needs_java
@pytest.mark.parametrize('name', OFFICIAL)
def test_the_scores_equal_the_official_scripts(name, endpoint, capsys):
    folder = real_data('drivelm')
    command = ['score', folder / name, '--references', folder / 'test_eval.json', '--json']
    result = json.loads(output_of(capsys, *command, *endpoint.flags))
    scores, raw = values(result), result['drivelm']['raw']
    captions = [raw[key] for key in ('bleu_1', 'bleu_4', 'rouge_l', 'cider')]
    parts = scores['drivelm_accuracy'] / 100, scores['drivelm_match']
    assert (*parts, *captions, scores['drivelm'] / 100) == pytest.approx(OFFICIAL[name], abs=1e-6)


def test_the_rule_written_out(answers, score, endpoint, tmp_path):
    truth = dict(answers)
    answers['s_f0_0'] = 'A car at <c1,CAM_FRONT,108.0,458.0>.'  # 15.5 away; the van is not found
    answers['s_f0_3'] = 'never judged'
    answers['s_f1_0'] = 'A van at 900.0, 400.0 and a car at 158.5, 458.0'  # the car is 16 away
    answers['s_f1_1'] = 'never compared'
    answers['s_f2_2'] = 'Notice 200.5 450.0, 200.5 450.0, 1.0 1.0 and 7.5'
    answers['s_f2_4'] = 'Speed up.'
    answers['s_f2_5'] = 'B.'
    endpoint.reply = lambda case: '100' if case['answer'] in case['references'] else '20'
    result = score(answers, *endpoint.flags, '--report', tmp_path / 'r.html')

    def openings(texts):
        return {n: tokenize_with_python([texts[f's_f{n}_0']]) for n in range(3)}

    pair = openings(truth), openings(answers)
    bleus = Bleu(4).compute_score(*pair, verbose=0)[0]
    rouge, cider = (scorer.compute_score(*pair)[0] for scorer in (Rouge(), Cider()))
    accuracy, judge = 100 * 4 / 5, (4 * 100 + 20) / 5
    language = 100 * (sum(bleus) / 4 + rouge + cider / 10) / 3
    f1 = 2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2)
    match = (100 * (1 + 1 + f1) / 3 + (100 + 100 + 20) / 3) / 2
    final = 0.4 * judge + 0.2 * (language + match + accuracy)
    expected = [final, accuracy, judge, language, match]
    assert list(values(result).values())[:5] == pytest.approx(expected, abs=1e-5)
    assert result['metrics']['drivelm']['low'] < final < result['metrics']['drivelm']['high']
    assert result['drivelm']['left_out'] == 2 and result['judge']['model'] == 'stand-in'
    assert result['drivelm']['counted'] == dict(accuracy=5, judge=5, language=3, match=3)
    assert all(case.keys() == {'references', 'answer'} for case in endpoint.cases)
    assert 'never judged' not in str(endpoint.cases)
    assert list(result['tags']) == ['perception', 'prediction', 'planning', 'behavior']
    assert values(result['tags']['planning'])['drivelm_judge'] == pytest.approx(judge)
    assert values(result['tags']['planning'])['drivelm'] is None
    page = (tmp_path / 'r.html').read_text()
    assert (page.count('left out</small>'), page.count('<tr class="wrong"')) == (2, 3)


def test_without_a_judge_there_is_no_final_score(answers, score):
    result = score(answers)
    assert list(result['metrics'])[:3] == ['drivelm_accuracy', 'drivelm_language', 'drivelm_f1']
    assert 'drivelm' not in result['metrics'] and 'judge' not in result
    assert values(result)['drivelm_f1'] == pytest.approx(100)
    assert any('no final score without a judge' in note for note in result['notes'])


def test_a_part_without_questions_gives_no_final_score(answers, score, endpoint):
    some = {name: answer for name, answer in answers.items() if not name.endswith('_0')}
    result = score(some, '--shared-ids', *endpoint.flags)
    assert values(result)['drivelm'] is values(result)['drivelm_language'] is None
    assert result['drivelm']['left_out'] == 6
    assert any('3 frames lack their opening question' in note for note in result['notes'])


def test_a_converted_or_sorted_file_scores_alike(answers, score, references, tmp_path, capsys):
    answers['s_f1_0'] = 'Nothing.'
    expected = score(answers)
    output_of(capsys, 'data', 'convert', references, tmp_path / 'table.jsonl')
    assert score(answers, table=tmp_path / 'table.jsonl') == expected
    references.write_text(json.dumps(json.loads(references.read_text()), sort_keys=True))
    assert score(answers) == expected
    references.write_text(references.read_text().replace('[0]', '[0.0]').replace('[2]', '["2"]'))
    assert score(answers) == expected


@pytest.mark.parametrize('tag', [None, [], [4], [1.5], [True], 'x'])
def test_a_question_without_a_valid_tag_is_named(tag, answers, references, tmp_path, capsys):
    content = json.loads(references.read_text())
    content['s']['key_frames']['f1']['QA']['prediction'][0]['tag'] = tag
    rows = write_rows(tmp_path / 'p.jsonl', [dict(id=k, answer=v) for k, v in answers.items()])
    message = error_of(capsys, 'score', rows, '--references', write_json(references, content))
    assert 'frame f1, question 3: drivelm needs' in message


def test_the_training_file_has_no_tags_and_is_scored_as_any_table(references):
    assert Scorer(read_records(references.with_name('train_sample.json'))).metrics == (
        'token_f1',
        'accuracy',
    )


def test_each_true_point_is_taken_once_and_only_from_nearby():
    rng = random.Random(0)
    for _ in range(300):
        true, given = (
            [(rng.randrange(60) + 0.5, rng.randrange(60) + 0.0) for _ in range(rng.randrange(5))]
            for _ in range(2)
        )
        matched, f1 = match_points(str(given), str(true))
        assert all(matched.count(point) <= true.count(point) for point in matched)
        assert all(any(abs(x - u) + abs(y - v) < 16 for u, v in given) for x, y in matched)
        assert f1 == pytest.approx(2 * len(matched) / (len(true) + len(given) or 1), abs=1e-6)
        assert match_points(str(true[::-1]), str(true)).f1 == pytest.approx(1 if true else 0)

import json
import os

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.spice import spice

from hopmm import UserError
from hopmm.evaluation import Scorer, captions
from hopmm.evaluation.captions import java_version, tokenize_with_java, tokenize_with_python
from hopmm.readers import read_records
from tests.helpers import record
from tests.layouts import BDDX_ANSWERS, write_drama, write_drivegpt4
from tests.pretrained import real_data

needs_java = pytest.mark.skipif(not java_version() and not os.environ.get('CI'), reason='no Java')
NAMES = {f'bleu_{n}': f'Bleu_{n}' for n in (1, 2, 3, 4)}
NAMES |= {'meteor': 'METEOR', 'rouge_l': 'ROUGE_L', 'cider': 'CIDEr'}


@pytest.fixture
def no_java(monkeypatch):
    monkeypatch.setenv('PATH', '')


@needs_java
@pytest.mark.parametrize(
    'name',
    ['drivelm_all', *(pytest.param(n, marks=pytest.mark.slow) for n in ('abstract50s', 'nlgeval'))],
)
def test_scores_equal_pycocoevalcaps(name):
    golden = json.loads((real_data('caption_metrics') / f'golden_{name}.json').read_text())
    answers, references = (
        [item[k] for item in golden['items']] for k in ('candidate', 'references')
    )
    if name == 'nlgeval':  # its published values are of untokenized text
        texts = captions.Captions(answers, references, list)
        measures = [*map(texts.bleu, (1, 2, 3, 4)), texts.meteor(), texts.rouge_l(), texts.cider()]
        values = [m.score(m.counts(range(len(answers))).sum(axis=0)) for m in measures]
    else:
        card = Scorer([record(n, *texts) for n, texts in enumerate(references)], list(NAMES))(
            answers
        )
        values = [estimate.value / 100 for estimate in card.metrics.values()]
    assert values == pytest.approx([golden['scores'][key] for key in NAMES.values()], abs=1e-8)


@needs_java
@pytest.mark.slow
def test_odd_text_never_shifts_a_row():
    odd = [
        'a\rb',
        'a\nb\u2028c\x85d\x0be\x0c',
        '',
        '|||',
        'x ||| y | z',
        '\u8eca \U0001f697 caf\xe9',
    ]
    odd += ['<a b="', '">', '<!-- x', '-->', '\x00', '...', '\ud800']
    plain = [f'the car {number} stops at the light' for number in range(len(odd))]
    texts = [text for pair in zip(odd, plain, strict=True) for text in pair]
    card = Scorer([record(n, text) for n, text in enumerate(texts)], ['meteor', 'cider'])(texts)
    assert tokenize_with_java(texts)[1::2] == plain
    meteor = card.measures['meteor']
    assert meteor.score(meteor.counts(range(1, len(texts), 2))) == pytest.approx(1)
    assert np.isfinite(list(card.metrics.values())).all()


@needs_java
def test_the_python_tokenizer_agrees_on_plain_sentences():
    texts = [
        "The car isn't moving (yet).",
        'It\u2019s a "two-lane" road; 3.5 m, 1,000 cars!',
        'Left/right?',
    ]
    assert tokenize_with_python(texts) == tokenize_with_java(texts)


def test_without_java_the_stand_in_says_so_and_meteor_is_refused(no_java):
    records = [record(0, 'The car stops.'), record(1, 'It goes.')]
    card = Scorer(records, ['rouge_l'])(['the car stops', 'no'])
    assert card.metrics['rouge_l'].value == 50 and 'a Python tokenizer' in card.notes[-1]
    with pytest.raises(UserError, match='meteor needs Java'):
        Scorer(records, ['meteor'])


def test_spice_says_what_it_lacks_and_passes_rows_in_order(monkeypatch, tmp_path):
    monkeypatch.setattr(spice, '__file__', str(tmp_path / 'spice.py'))
    monkeypatch.setattr(captions, 'java_version', lambda: 17)
    with pytest.raises(
        UserError, match=r'lacks Java 8 to 14 .*found Java 17.* and CoreNLP 3\.6\.0'
    ):
        Scorer([record(0, 'A car.')], ['spice'])

    class StandIn:
        def compute_score(self, references, answers):
            return None, [
                {'All': {'f': float(answers[k] == references[k])}} for k in sorted(answers)
            ]

    monkeypatch.setattr(spice, 'Spice', StandIn)
    measure = captions.Captions(list('abcdefghijkl'), [['c']] * 12, list).spice()
    assert measure.counts(range(12))[:, 0].nonzero()[0].tolist() == [2]


def test_bddx_joins_its_turns_and_scores_each_difficulty_on_its_own(tmp_path, no_java):
    said = [('The car stops', 'because the road is clear.')] * 5 + [BDDX_ANSWERS[5]]
    card = Scorer(read_records(write_drivegpt4(tmp_path)))(
        [t for pair in said for t in (*pair, 'x')]
    )
    assert list(card.by_tag) == ['Easy', 'Medium', 'Hard'] and len(card.records) == 6
    for scores, rows in ((card.metrics, range(6)), (card.by_tag['Hard'], (4, 5))):
        references, answers = (
            {row: [' '.join(pairs[row]).lower().rstrip('.')] for row in rows}
            for pairs in (BDDX_ANSWERS, said)
        )
        cider, bleu = (scorer.compute_score(references, answers)[0] for scorer in (Cider(), Bleu()))
        assert scores['cider'].value == pytest.approx(100 * cider)
        assert scores['bleu_4'].value == pytest.approx(100 * bleu[3])


def test_dramas_cider_is_not_multiplied(tmp_path, no_java):
    records = read_records(write_drama(tmp_path))
    scores = Scorer(records, ['cider', 'rouge_l'])([r.references[0] for r in records]).metrics
    assert (scores['cider'].value, scores['rouge_l'].value) == pytest.approx((10, 100))


@pytest.mark.parametrize(
    ('text', 'is_noted'),
    [
        ('前方有一辆白色货车正在减速', True),
        ('前の車がブレーキをかけています', True),
        ('รถคันหน้ากำลังชะลอความเร็ว ควรหยุด', True),
        ('前方 有 一辆 白色 货车 正在 减速', False),
        ('앞차가 속도를 줄이고 있습니다', False),
        ('The sign says 止まれ.', False),
    ],
)
def test_text_without_spaces_between_words_is_noted(no_java, text, is_noted):
    def noted(metric, reference, answer):
        notes = Scorer([record(0, reference)], [metric])([answer]).notes
        return any('spaces between words' in note for note in notes)

    assert noted('bleu_1', text, 'Stop.') == noted('rouge_l', 'Stop.', text) == is_noted
    assert not noted('accuracy', text, text)

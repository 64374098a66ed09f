import pytest

from hopmm import UserError
from hopmm.engine import QAMetric
from hopmm.structures import Prediction, Sample
from tests.helpers import read_rows

SAMPLES = [
    Sample('Go?', references=['Yes.'], id=str(index), tag=tag)
    for index, tag in enumerate(['car', 'car', 'sign', None])
]


def test_accuracy_overall_and_by_tag_with_padding_counted_once(tmp_path):
    metric = QAMetric(out_file=str(tmp_path / 'out.jsonl'))
    metric.process([*SAMPLES, SAMPLES[0]], list(map(Prediction, ['yes', 'No', 'No', 'No', 'yes'])))
    assert metric.evaluate(4) == {'accuracy': 25, 'accuracy/car': 50, 'accuracy/sign': 0}
    rows = read_rows(tmp_path / 'out.jsonl')
    assert [row['id'] for row in rows] == ['0', '1', '2', '3']
    assert rows[0] == {'id': '0', 'question': 'Go?', 'answer': 'yes', 'format_version': 1}


def test_an_incomplete_run_is_not_scored():
    metric = QAMetric()
    metric.process(SAMPLES[:3], [Prediction('Yes.')] * 3)
    with pytest.raises(UserError, match='3 different samples were answered, of 4'):
        metric.evaluate(4)

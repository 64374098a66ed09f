import pytest

from hopmm import UserError
from hopmm.datasets.dataset import to_sample
from hopmm.engine import QAMetric
from hopmm.structures import Prediction
from tests.helpers import record

RECORDS = [record(n, 'Yes.', tag=tag) for n, tag in enumerate(['car', 'car', 'sign', None])]
SAMPLES = [to_sample(entry._asdict()) for entry in RECORDS]


@pytest.fixture
def metric():
    metric = QAMetric()
    metric.prepare(RECORDS)
    return metric


def test_accuracy_overall_and_by_tag_whatever_the_order(metric):
    metric.process(SAMPLES[::-1], list(map(Prediction, ['No', 'No', 'No', 'yes'])))
    scores = metric.evaluate(4)
    assert [scores[f'accuracy{tag}'] for tag in ('', '/car', '/sign')] == [25, 50, 0]
    assert scores['accuracy_low'] < 25 < scores['accuracy_high']


def test_an_incomplete_run_is_not_scored(metric):
    metric.process(SAMPLES[:3], [Prediction('Yes.')] * 3)
    with pytest.raises(UserError, match='row 3 and 0 more rows got no answer'):
        metric.evaluate(4)


def test_cut_answers_are_counted_in_each_evaluation(metric):
    for reasons, count in [(['length', 'stop'] * 2, 2), (['stop'] * 4, 0), ([None] * 4, None)]:
        metric.process(SAMPLES, [Prediction('Yes.', finish_reason=reason) for reason in reasons])
        assert metric.evaluate(4).get('cut_answers') == count

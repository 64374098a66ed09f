# See docs/benchmarks.md. The validation file has no answers: the leaderboard scores it.
_drivelm = '{{$HOPMM_DATA:data}}/drivelm'

train_dataloader = dict(
    batch_size=2,
    num_workers=4,
    dataset=dict(type='QADataset', ann_file=_drivelm + '/v1_1_train_nus.json'))
test_dataloader = dict(
    batch_size=8,
    num_workers=4,
    dataset=dict(type='QADataset', ann_file=_drivelm + '/v1_1_val_nus_q_only.json'))

test_evaluator = dict(type='QAMetric')

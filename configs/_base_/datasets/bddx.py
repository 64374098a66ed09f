# BDD-X's CSV has bad rows, and testing never skips a row. So these tables are converted from it;
# see docs/benchmarks.md.
_bddx = '{{$HOPMM_DATA:data}}/bddx'

train_dataloader = dict(
    batch_size=4, num_workers=4, dataset=dict(type='QADataset', ann_file=_bddx + '/train.jsonl'))
val_dataloader = dict(
    batch_size=4, num_workers=4, dataset=dict(type='QADataset', ann_file=_bddx + '/val.jsonl'))
test_dataloader = dict(
    batch_size=4, num_workers=4, dataset=dict(type='QADataset', ann_file=_bddx + '/test.jsonl'))

val_evaluator = dict(type='QAMetric')
test_evaluator = dict(type='QAMetric')

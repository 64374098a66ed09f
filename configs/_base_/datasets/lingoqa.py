_lingoqa = '{{$HOPMM_DATA:data}}/lingoqa'

train_dataloader = dict(
    batch_size=4,
    num_workers=4,
    dataset=dict(
        type='QADataset',
        ann_file=[_lingoqa + '/action/train.parquet', _lingoqa + '/scenery/train.parquet']))
test_dataloader = dict(
    batch_size=4,
    num_workers=4,
    dataset=dict(type='QADataset', ann_file=_lingoqa + '/evaluation/val.parquet'))

# No validation: val.parquet is the test set, and must not be used to choose settings.
test_evaluator = dict(type='QAMetric')

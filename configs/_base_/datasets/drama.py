_drama = '{{$HOPMM_DATA:data}}/drama/integrated_output_v2.json'

train_dataloader = dict(
    batch_size=4, num_workers=4, dataset=dict(type='QADataset', ann_file=_drama, split='train'))
val_dataloader = dict(
    batch_size=4, num_workers=4, dataset=dict(type='QADataset', ann_file=_drama, split='val'))
test_dataloader = dict(
    batch_size=4, num_workers=4, dataset=dict(type='QADataset', ann_file=_drama, split='test'))

val_evaluator = dict(type='QAMetric')
test_evaluator = dict(type='QAMetric')

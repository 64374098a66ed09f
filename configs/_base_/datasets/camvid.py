_camvid = '{{$HOPMM_DATA:data}}/camvid'

train_dataloader = dict(
    batch_size=8,
    num_workers=1,
    sampler=dict(type='GlobalBatchSampler', shuffle=True),
    dataset=dict(type='QADataset', ann_file=_camvid + '/qa_train.jsonl'))
val_dataloader = dict(
    batch_size=8,
    num_workers=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='QADataset', ann_file=_camvid + '/qa_val.jsonl'))
test_dataloader = dict(
    batch_size=8,
    num_workers=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='QADataset', ann_file=_camvid + '/qa_test.jsonl'))

val_evaluator = dict(type='QAMetric')
test_evaluator = dict(type='QAMetric')

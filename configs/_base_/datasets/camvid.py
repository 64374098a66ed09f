_camvid = '{{$HOPMM_DATA:data}}/camvid'

train_dataloader = dict(
    batch_size=8,
    num_workers=1,
    sampler=dict(type='GlobalBatchSampler', shuffle=True),
    dataset=dict(type='QADataset', ann_file=_camvid + '/qa_train.jsonl'))
val_dataloader = dict(
    batch_size=8,
    num_workers=1,
    dataset=dict(type='QADataset', ann_file=_camvid + '/qa_val.jsonl'))
test_dataloader = dict(
    batch_size=8,
    num_workers=1,
    dataset=dict(type='QADataset', ann_file=_camvid + '/qa_test.jsonl'))

# Each clip is one frame, and neighbouring frames look alike, so intervals resample them in blocks.
val_evaluator = dict(type='QAMetric', block=10)
test_evaluator = dict(type='QAMetric', block=10)

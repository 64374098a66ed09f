# CamVid-QA and CamVid-QA 2 together. They have no validation split: hold a drive out instead.
_camvid = '{{$HOPMM_DATA:data}}/camvid'
_tables = dict(type='QADataset', name_tables=True)

# A frame has about 8 questions, which share one prefill unless a hint reads the question.
train_dataloader = dict(
    batch_size=16,
    num_workers=1,
    sampler=dict(type='ClipBatchSampler', whole_clips=True),
    dataset=dict(_tables, ann_file=[_camvid + '/qa_train.jsonl', _camvid + '/qa2_train.jsonl']))
test_dataloader = dict(
    batch_size=16,
    num_workers=1,
    dataset=dict(_tables, ann_file=[_camvid + '/qa_test.jsonl', _camvid + '/qa2_test.jsonl']))

# Each clip is one frame, and neighbouring frames look alike, so intervals resample them in blocks.
test_evaluator = dict(type='QAMetric', block=10)

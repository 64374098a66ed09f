# Your own table of videos or frames; see docs/data.md. About 5% is held out, in whole drives or
# videos, for validation, which selects the best checkpoint.
_custom = '{{$HOPMM_DATA:data}}/custom'

# A clip's questions share its prefill, and a micro-batch holds as many as fit max_tokens.
train_dataloader = dict(
    max_tokens=6144,
    sampler=dict(type='MixedClipSampler'),
    num_workers=4,
    dataset=dict(type='QADataset', ann_file=_custom + '/train.csv', without_share=0.05))
val_dataloader = dict(
    batch_size=2,
    num_workers=4,
    dataset=dict(type='QADataset', ann_file=_custom + '/train.csv', share=0.05))
test_dataloader = dict(
    batch_size=2, num_workers=4, dataset=dict(type='QADataset', ann_file=_custom + '/test.csv'))

val_evaluator = dict(type='QAMetric')
test_evaluator = dict(type='QAMetric')

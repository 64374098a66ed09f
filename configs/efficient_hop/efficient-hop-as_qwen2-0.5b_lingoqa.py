# No Question hint, and a clip's questions share a batch, so each clip is prefilled once.
_base_ = 'efficient-hop_qwen2-0.5b_lingoqa.py'

model = dict(hints=dict(question=None))

train_dataloader = dict(batch_size=16, sampler=dict(type='ClipBatchSampler'))

# Without the Question hint, and with a clip's questions together, so a clip is prefilled once.
_base_ = 'efficient-hop_qwen2-0.5b_lingoqa.py'

model = dict(hints=dict(question=None))

train_dataloader = dict(batch_size=16, sampler=dict(type='ClipBatchSampler'))

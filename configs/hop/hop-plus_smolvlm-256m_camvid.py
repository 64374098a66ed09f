# The recommended config for CamVid-QA: the baseline, plus a sentence about what DETR detects on
# each side of the frame.
_base_ = '../baselines/smolvlm-256m_camvid.py'

model = dict(hints=dict(words=dict(type='DETRWords', image_size=(600, 800))))
# No part reads the question, so a frame's questions share one prefill.
train_dataloader = dict(sampler=dict(type='ClipBatchSampler'))

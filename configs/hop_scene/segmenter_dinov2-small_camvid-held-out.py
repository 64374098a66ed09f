# The segmenter trained without drive 0006R0, so that settings can be tuned on that drive.
_base_ = 'segmenter_dinov2-small_camvid.py'

train_dataloader = dict(dataset=dict(without_drives=['0006R0']))
test_dataloader = dict(dataset=dict(split='train', drives=['0006R0']))

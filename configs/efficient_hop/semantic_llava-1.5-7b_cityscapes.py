# Stage 2: a Mask2Former head on LLaVA's encoder, on Cityscapes.
_base_ = [
    '../_base_/models/mask2former-head.py',
    '../_base_/datasets/cityscapes.py',
    '../_base_/schedules/mask2former_90k.py',
    '../_base_/default_runtime.py',
]

model = dict(
    backbone=dict(
        encoder=dict(type='CLIPEncoder', pretrained='llava-hf/llava-1.5-7b-hf', layer=-2)),
    neck=dict(in_channels=1024),
    decode_head=dict(num_classes=19, loss_cls=dict(class_weight=[1.0] * 19 + [0.1])))

feature_cache = dict(max_gb=0)  # random crops never repeat, so a cache would not help
default_hooks = dict(logger=dict(interval=50), checkpoint=dict(by_epoch=False, interval=5000))

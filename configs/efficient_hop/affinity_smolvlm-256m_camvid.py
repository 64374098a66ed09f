# Stage 1: DINOv2-small's patch tokens, distilled into a decoder on SmolVLM's encoder.
_base_ = ['../_base_/schedules/distillation.py', '../_base_/default_runtime.py']

model = dict(
    type='AffinityDistiller',
    encoder=dict(type='SigLIPEncoder', pretrained='HuggingFaceTB/SmolVLM-256M-Instruct'),
    teacher=dict(type='DINOv2Affinity', pretrained='facebook/dinov2-small', image_size=448),
    decoder=dict(type='AffinityDecoder'))

_frames = dict(type='ClipDataset', ann_file='{{$HOPMM_DATA:data}}/camvid/qa_train.jsonl')
train_dataloader = dict(
    batch_size=1,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(_frames, without_drives=['0006R0']))
val_dataloader = test_dataloader = dict(
    batch_size=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(_frames, drives=['0006R0']))
val_evaluator = test_evaluator = dict(type='AffinityMetric')

train_cfg = dict(max_iters=2000, val_interval=1000)
optim_wrapper = dict(optimizer=dict(lr=1e-3, betas=(0.9, 0.95)))
default_hooks = dict(logger=dict(interval=50), checkpoint=dict(by_epoch=False, interval=500))

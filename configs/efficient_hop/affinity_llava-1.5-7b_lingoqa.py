# Stage 1: DINOv2-large distilled onto LLaVA's encoder, on LingoQA's frames.
_base_ = [
    '../_base_/schedules/distillation.py',
    '../_base_/default_runtime.py',
]

model = dict(
    type='AffinityDistiller',
    encoder=dict(type='CLIPEncoder', pretrained='llava-hf/llava-1.5-7b-hf', layer=-2),
    teacher=dict(type='DINOv2Affinity', pretrained='facebook/dinov2-large', image_size=518),
    decoder=dict(type='AffinityDecoder', num_layers=4, num_heads=8, width=512))

_lingoqa = '{{$HOPMM_DATA:data}}/lingoqa'
train_dataloader = dict(
    batch_size=2,  # clips per GPU
    num_workers=4,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        type='ClipDataset',
        ann_file=[_lingoqa + '/action/train.parquet', _lingoqa + '/scenery/train.parquet']))
# There is no validation, because LingoQA's only other frames are its test set.
test_dataloader = dict(
    batch_size=2,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='ClipDataset', ann_file=_lingoqa + '/evaluation/val.parquet'))
test_evaluator = dict(type='AffinityMetric')

default_hooks = dict(checkpoint=dict(by_epoch=False, interval=1000))

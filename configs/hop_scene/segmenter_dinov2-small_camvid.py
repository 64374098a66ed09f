# The teacher of hop-scene_smolvlm-256m_camvid2: two layers on a frozen DINOv2-small, which learn
# from the label maps of CamVid's training drives. Frames are not augmented, so that DINOv2's
# features are computed once and then come from the cache.
_base_ = '../_base_/default_runtime.py'

model = dict(
    type='mmseg.EncoderDecoder',
    data_preprocessor=dict(type='mmseg.SegDataPreProcessor', bgr_to_rgb=True, size_divisor=1),
    backbone=dict(
        type='hopmm.EncoderBackbone',
        encoder=dict(
            type='DINOv2Encoder',
            pretrained='facebook/dinov2-small',
            image_size=518,
            view='stretch')),
    decode_head=dict(
        type='mmseg.FCNHead',
        in_channels=384,
        channels=128,
        num_convs=1,
        kernel_size=1,
        concat_input=False,
        num_classes=11,
        loss_decode=dict(type='mmseg.CrossEntropyLoss')),
    test_cfg=dict(mode='whole'))

_camvid = dict(
    type='CamVidDataset',
    data_root='{{$HOPMM_DATA:data}}/camvid',
    pipeline=[
        dict(type='LoadImageFromFile', imdecode_backend='pillow'),  # the decoder that HoP uses
        dict(type='mmseg.LoadAnnotations'),
        dict(type='mmseg.PackSegInputs'),
    ])
train_dataloader = dict(
    batch_size=1, sampler=dict(type='InfiniteSampler'), dataset=dict(_camvid, split='train'))
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(_camvid, split='test'))
test_evaluator = dict(type='mmseg.IoUMetric')

train_cfg = dict(type='IterBasedTrainLoop', max_iters=1500)
test_cfg = dict(type='TestLoop')
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.05))
param_scheduler = dict(type='PolyLR', power=0.9, eta_min=0, by_epoch=False)
default_hooks = dict(logger=dict(interval=100), checkpoint=dict(by_epoch=False, interval=500))

# Stage 2 on CamVid, slimmed to train on a CPU. Frames are not augmented, so that the encoder's
# features are computed once and then come from the cache.
_base_ = [
    '../_base_/models/mask2former-head.py',
    '../_base_/schedules/mask2former_90k.py',
    '../_base_/default_runtime.py',
]

_attention = dict(embed_dims=64, num_heads=4)
_ffn = dict(embed_dims=64, feedforward_channels=256)
_sine = dict(num_feats=32)
model = dict(
    backbone=dict(
        encoder=dict(type='SigLIPEncoder', pretrained='HuggingFaceTB/SmolVLM-256M-Instruct')),
    neck=dict(in_channels=768, narrow_to=256, out_channels=64),
    decode_head=dict(
        num_classes=11,
        loss_cls=dict(class_weight=[1.0] * 11 + [0.1]),
        num_queries=20,
        in_channels=[64] * 4,
        feat_channels=64,
        out_channels=64,
        positional_encoding=_sine,
        pixel_decoder=dict(
            positional_encoding=_sine,
            encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg=_attention, ffn_cfg=_ffn))),
        transformer_decoder=dict(
            num_layers=3,
            layer_cfg=dict(self_attn_cfg=_attention, cross_attn_cfg=_attention, ffn_cfg=_ffn)),
        train_cfg=dict(num_points=4096)))

_camvid = dict(
    type='CamVidDataset',
    data_root='{{$HOPMM_DATA:data}}/camvid',
    pipeline=[
        dict(type='LoadImageFromFile', imdecode_backend='pillow'),  # the decoder that HoP uses
        dict(type='mmseg.LoadAnnotations'),
        dict(type='mmseg.PackSegInputs'),
    ])
_in_order = dict(batch_size=1, sampler=dict(type='DefaultSampler', shuffle=False))
train_dataloader = dict(
    batch_size=1,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(_camvid, split='train', without_drives=['0006R0']))
val_dataloader = dict(_in_order, dataset=dict(_camvid, split='train', drives=['0006R0']))
test_dataloader = dict(_in_order, dataset=dict(_camvid, split='test'))
val_evaluator = test_evaluator = dict(type='mmseg.IoUMetric')

train_cfg = dict(max_iters=2400, val_interval=800)
optim_wrapper = dict(optimizer=dict(lr=1e-3, fused=True))
default_hooks = dict(logger=dict(interval=100), checkpoint=dict(by_epoch=False, interval=500))

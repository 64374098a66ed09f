# A ViTDet pyramid and mmseg's Mask2Former head, with its published Cityscapes settings.
# A config that inherits this one adds the encoder, its width, the classes and the crop size.
_attention = dict(embed_dims=256, num_heads=8, batch_first=True)
_sine = dict(num_feats=128, normalize=True)

model = dict(
    type='mmseg.EncoderDecoder',
    # No mean or std, because the encoder normalises images itself, as it does inside HoP.
    data_preprocessor=dict(type='mmseg.SegDataPreProcessor', bgr_to_rgb=True, size_divisor=1),
    backbone=dict(type='hopmm.EncoderBackbone'),
    neck=dict(type='hopmm.ViTDetPyramid', out_channels=256),
    decode_head=dict(
        type='mmseg.Mask2FormerHead',
        in_channels=[256] * 4,
        strides=[4, 8, 16, 32],
        feat_channels=256,
        out_channels=256,
        num_queries=100,
        positional_encoding=_sine,
        pixel_decoder=dict(
            type='mmdet.MSDeformAttnPixelDecoder',
            positional_encoding=_sine,
            encoder=dict(
                num_layers=6,
                layer_cfg=dict(
                    self_attn_cfg=dict(_attention, num_levels=3, num_points=4, dropout=0.0),
                    ffn_cfg=dict(embed_dims=256, feedforward_channels=1024)))),
        transformer_decoder=dict(
            num_layers=9,
            layer_cfg=dict(
                self_attn_cfg=_attention,
                cross_attn_cfg=_attention,
                ffn_cfg=dict(embed_dims=256, feedforward_channels=2048))),
        loss_cls=dict(type='mmdet.CrossEntropyLoss', loss_weight=2.0),
        loss_mask=dict(type='mmdet.CrossEntropyLoss', use_sigmoid=True, loss_weight=5.0),
        loss_dice=dict(type='mmdet.DiceLoss', naive_dice=True, eps=1.0, loss_weight=5.0),
        train_cfg=dict(
            num_points=12544,
            oversample_ratio=3.0,
            importance_sample_ratio=0.75,
            sampler=dict(type='mmdet.MaskPseudoSampler'),
            assigner=dict(
                type='mmdet.HungarianAssigner',
                match_costs=[
                    dict(type='mmdet.ClassificationCost', weight=2.0),
                    dict(type='mmdet.CrossEntropyLossCost', use_sigmoid=True, weight=5.0),
                    dict(type='mmdet.DiceCost', pred_act=True, eps=1.0, weight=5.0),
                ]))),
    test_cfg=dict(mode='whole'))

# A light head on the frozen encoder, which first learns the training rows' `findings`. hopmm fills
# in its widths, its classes and their weights.
train_head = dict(
    decode_head=dict(
        type='mmseg.SETRUPHead', channels=96, up_scale=2, norm_cfg=dict(type='GN', num_groups=8)),
    optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.05, fused=True))

# Mask2Former's Cityscapes schedule.
train_cfg = dict(type='IterBasedTrainLoop', max_iters=90000, val_interval=5000)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')

_no_decay = dict(decay_mult=0.0)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=0.05),
    clip_grad=dict(max_norm=0.01),
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        custom_keys=dict(query_embed=_no_decay, query_feat=_no_decay, level_embed=_no_decay)))
param_scheduler = dict(type='PolyLR', power=0.9, eta_min=0, by_epoch=False)

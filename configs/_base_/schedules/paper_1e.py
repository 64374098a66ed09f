# The paper's schedule: 32 GPUs with 4 samples each. It does not mention gradient clipping, so this
# uses the usual 1.0.
train_cfg = dict(type='QATrainLoop', max_epochs=1, global_batch_size=128)
val_cfg = dict()
test_cfg = dict()

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=2e-5, weight_decay=0.0, fused=True),
    clip_grad=dict(max_norm=1.0))
param_scheduler = dict(type='WarmupCosineLR', warmup_ratio=0.03, by_epoch=False)

default_scope = 'hopmm'

# 'auto' is bf16 autocast over fp32 weights where the hardware has bf16, and fp32 elsewhere.
precision = 'auto'
# The host memory that each process may use to cache frozen features.
feature_cache = dict(max_gb=4)

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=10, log_metric_by_epoch=False),
    checkpoint=dict(
        type='CheckpointHook', interval=1, by_epoch=True, every_minutes=60, max_keep_ckpts=2))
# mmengine's default pattern matches 'time', so it would smooth a score such as accuracy/daytime.
log_processor = dict(by_epoch=False, mean_pattern=r'^[^/]*(loss|time|grad_norm)[^/]*$')
visualizer = dict(type='Visualizer', vis_backends=[dict(type='LocalVisBackend')])

randomness = dict(seed=0)
load_from = None
resume = False

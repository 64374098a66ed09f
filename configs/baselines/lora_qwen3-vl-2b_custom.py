# Qwen3-VL-2B with LoRA and without hints, on your own table, for one 24 GB GPU.
_base_ = [
    '../_base_/models/qwen3-vl-2b.py',
    '../_base_/datasets/custom_table.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

model = dict(
    video=dict(num_frames=8),
    llm=dict(lora=dict(r=16, lora_alpha=32, lora_dropout=0.05)))
model_wrapper_cfg = None  # too few parameters are trained for sharding to help

train_cfg = dict(max_epochs=3, global_batch_size=16)
# The pretrained adapter is fully fine-tuned, so it gets a lower learning rate, 2e-5.
optim_wrapper = dict(
    optimizer=dict(lr=1e-4), paramwise_cfg=dict(custom_keys={'adapter.': dict(lr_mult=0.2)}))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=200, save_best='auto'))

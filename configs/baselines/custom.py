# Any VLM with LoRA and without hints, on your own table. Set model.base to choose the VLM.
_base_ = [
    '../_base_/datasets/custom_table.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

model = dict(
    type='HoP',
    base='Qwen/Qwen3-VL-2B-Instruct',
    video=dict(num_frames=4),
    llm=dict(lora=dict(r=16, lora_alpha=32, lora_dropout=0.05), recompute=True))

train_cfg = dict(max_epochs=3, global_batch_size=16)
# The pretrained adapter is fully fine-tuned, so it gets a lower learning rate, 2e-5.
optim_wrapper = dict(
    optimizer=dict(lr=1e-4), paramwise_cfg=dict(custom_keys={'adapter.': dict(lr_mult=0.2)}))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=200, save_best='auto'))

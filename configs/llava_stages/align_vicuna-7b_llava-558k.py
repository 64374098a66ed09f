# LLaVA's first stage for Vicuna-7B: the adapter alone learns from captions.
_base_ = [
    '../_base_/models/vicuna-7b.py',
    '../_base_/datasets/llava-558k.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

model = dict(llm=dict(freeze=True))
train_cfg = dict(global_batch_size=256)
optim_wrapper = dict(optimizer=dict(lr=1e-3))

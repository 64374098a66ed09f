# LLaVA-1.5-7B without hints, on BDD-X.
# Eight frames of 24 x 24 tokens overflow Vicuna's 4,096 positions, so each is pooled to 20 x 20.
_base_ = [
    '../_base_/models/llava-1.5-7b.py',
    '../_base_/datasets/bddx.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

model = dict(video=dict(num_frames=8), adapter=dict(pool_to=20))

# LLaVA-1.5-7B without hints, on DRAMA.
_base_ = [
    '../_base_/models/llava-1.5-7b.py',
    '../_base_/datasets/drama.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

# LLaVA's second stage for Vicuna-7B: the adapter and the LLM learn from conversations.
_base_ = [
    '../_base_/models/vicuna-7b.py',
    '../_base_/datasets/llava-665k.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

load_from = 'work_dirs/align_vicuna-7b_llava-558k'

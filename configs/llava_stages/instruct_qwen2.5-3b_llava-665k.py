# LLaVA's second stage for Qwen2.5-3B: the adapter and the LLM learn from conversations.
_base_ = [
    '../_base_/models/qwen2.5-3b.py',
    '../_base_/datasets/llava-665k.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

load_from = 'work_dirs/align_qwen2.5-3b_llava-558k'

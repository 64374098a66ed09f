# LLaVA's second stage for Qwen2-0.5B: the adapter and the LLM learn from conversations.
_base_ = [
    '../_base_/models/qwen2-0.5b.py',
    '../_base_/datasets/llava-665k.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

load_from = 'work_dirs/align_qwen2-0.5b_llava-558k'

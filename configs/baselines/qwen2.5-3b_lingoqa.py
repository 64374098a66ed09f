# CLIP and Qwen2.5-3B without hints, on LingoQA.
_base_ = [
    '../_base_/models/qwen2.5-3b.py',
    '../_base_/datasets/lingoqa.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

load_from = 'work_dirs/instruct_qwen2.5-3b_llava-665k'

# Qwen3-VL-2B without hints, on LingoQA.
_base_ = [
    '../_base_/models/qwen3-vl-2b.py',
    '../_base_/datasets/lingoqa.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

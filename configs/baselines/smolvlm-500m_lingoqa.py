# SmolVLM-500M without hints, on LingoQA.
_base_ = [
    '../_base_/models/smolvlm-500m.py',
    '../_base_/datasets/lingoqa.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

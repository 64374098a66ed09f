# SmolVLM2-2.2B without hints, on LingoQA.
_base_ = [
    '../_base_/models/smolvlm2-2.2b.py',
    '../_base_/datasets/lingoqa.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

# SmolVLM-256M without hints, fine-tuned on CamVid-QA.
_base_ = [
    '../_base_/models/smolvlm-256m.py',
    '../_base_/datasets/camvid.py',
    '../_base_/schedules/small_1e.py',
    '../_base_/default_runtime.py',
]

test_cfg = dict(allow_leakage=['0001TP'])  # CamVid's own split divides this drive

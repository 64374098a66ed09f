# SmolVLM-256M without hints, fine-tuned on CamVid-QA and CamVid-QA 2.
_base_ = [
    '../_base_/models/smolvlm-256m.py',
    '../_base_/datasets/camvid2.py',
    '../_base_/schedules/small_1e.py',
    '../_base_/default_runtime.py',
]

val_cfg = None
test_cfg = dict(allow_leakage=['0001TP'])  # CamVid's own split divides this drive

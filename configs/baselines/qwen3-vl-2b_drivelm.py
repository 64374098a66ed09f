# Qwen3-VL-2B without hints, on DriveLM.
_base_ = [
    '../_base_/models/qwen3-vl-2b.py',
    '../_base_/datasets/drivelm.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

# The questions name cameras. An opening answer ends with its objects' points, so it needs room.
model = dict(frame_label='{camera}:', max_new_tokens=512)

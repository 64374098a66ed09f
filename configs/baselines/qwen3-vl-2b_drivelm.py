# Qwen3-VL-2B without hints, on DriveLM.
_base_ = [
    '../_base_/models/qwen3-vl-2b.py',
    '../_base_/datasets/drivelm.py',
    '../_base_/schedules/paper_1e.py',
    '../_base_/default_runtime.py',
]

# The questions refer to cameras by name. A key frame's first answer ends with the coordinates of
# its objects, so it needs many tokens.
model = dict(frame_label='{camera}:', max_new_tokens=512)

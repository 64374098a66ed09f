# Tries out a DriveLM submission on a CPU. The sample's two files show the same nine key frames,
# so its scores mean nothing.
_base_ = [
    '../_base_/models/smolvlm-256m.py',
    '../_base_/datasets/drivelm.py',
    '../_base_/schedules/small_1e.py',
    '../_base_/default_runtime.py',
]

_drivelm = '{{$HOPMM_DATA:data}}/drivelm'

model = dict(frame_label='{camera}:', max_new_tokens=256)
train_cfg = dict(max_iters=5)
default_hooks = dict(logger=dict(interval=1))
train_dataloader = dict(num_workers=1, dataset=dict(ann_file=_drivelm + '/train_sample.json'))
test_dataloader = dict(num_workers=1, dataset=dict(ann_file=_drivelm + '/test_eval.json'))
test_cfg = dict(allow_leakage=True)

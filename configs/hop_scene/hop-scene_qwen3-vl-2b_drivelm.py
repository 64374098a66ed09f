# Qwen3-VL-2B on DriveLM, told in words what the paper's Mask2Former finds.
_base_ = '../baselines/qwen3-vl-2b_drivelm.py'

_mask2former = dict(
    type='HFSegmenter', processor=dict(size=dict(shortest_edge=512, longest_edge=1024)))
model = dict(hints=dict(scene=dict(type='SceneWords', sources=dict(mask2former=_mask2former))))

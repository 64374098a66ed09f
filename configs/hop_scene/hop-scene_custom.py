# Any VLM with LoRA, on your own table, told in words what DETR finds. Name another as model.base,
# and add your own perception to the sources; see docs/hints.md.
_base_ = '../baselines/custom.py'

_detr = dict(
    type='HFDetector',
    pretrained='facebook/detr-resnet-50',
    labels=['person', 'bicycle', 'motorcycle', 'car', 'truck', 'bus', 'traffic light', 'stop sign'],
    min_score=0.9)
model = dict(hints=dict(scene=dict(type='SceneWords', sources=dict(detr=_detr))))

# Any VLM with LoRA, on your own table, plus DETR's detections as text. Set model.base to choose the
# VLM, and add your own perception models to the sources; see docs/hints.md.
_base_ = '../baselines/custom.py'

_detr = dict(
    type='HFDetector',
    pretrained='facebook/detr-resnet-50',
    labels=['person', 'bicycle', 'motorcycle', 'car', 'truck', 'bus', 'traffic light', 'stop sign'],
    min_score=0.9)
model = dict(hints=dict(scene=dict(type='SceneWords', sources=dict(detr=_detr))))

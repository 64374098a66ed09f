# The baseline, plus DETR's detections as text. DETR was not trained on CamVid, and has no class for
# fences or trees.
_base_ = '../baselines/smolvlm-256m_camvid2.py'

_detr = dict(
    type='HFDetector',
    pretrained='facebook/detr-resnet-50',
    processor=dict(size=dict(shortest_edge=600, longest_edge=800)),
    labels=['person', 'bicycle', 'motorcycle', 'car', 'truck', 'bus', 'traffic light', 'stop sign'],
    names=dict(person='pedestrian', bicycle='cyclist', truck='car', bus='car'),
    min_score=0.9)
model = dict(hints=dict(scene=dict(type='SceneWords', sources=dict(detr=_detr))))

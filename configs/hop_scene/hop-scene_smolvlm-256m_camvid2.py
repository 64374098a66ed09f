# Adds a segmenter to DETR, which also finds fences, trees and the ground. The segmenter must be
# trained first.
_base_ = 'hop-scene-detr_smolvlm-256m_camvid2.py'

_segmenter = dict(
    type='HeadSegmenter',
    pretrained='work_dirs/segmenter_dinov2-small_camvid',
    encoder=dict(
        type='DINOv2Encoder', pretrained='facebook/dinov2-small', image_size=518, view='stretch'),
    min_area=0.0015)  # two of its patches; most smaller regions are false positives
_road_users = dict(labels=['person', 'bicycle', 'car', 'truck', 'bus'], min_area=0.0015)
model = dict(hints=dict(scene=dict(sources=dict(detr=_road_users, segmenter=_segmenter))))

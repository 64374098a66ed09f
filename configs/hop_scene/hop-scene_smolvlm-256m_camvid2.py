# The baseline, told in words what a segmenter finds. That teacher is trained first.
_base_ = '../baselines/smolvlm-256m_camvid2.py'

_segmenter = dict(
    type='HeadSegmenter',
    pretrained='work_dirs/segmenter_dinov2-small_camvid',
    encoder=dict(
        type='DINOv2Encoder', pretrained='facebook/dinov2-small', image_size=518, view='stretch'),
    min_area=0.0015)  # two of its patches; most smaller areas are mistakes
model = dict(hints=dict(scene=dict(type='SceneWords', sources=dict(segmenter=_segmenter))))

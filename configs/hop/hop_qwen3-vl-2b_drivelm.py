# HoP on Qwen3-VL-2B, on DriveLM.
_base_ = '../baselines/qwen3-vl-2b_drivelm.py'

model = dict(
    hints=dict(
        affinity=dict(type='DINOv2Affinity'),
        semantic=dict(type='Mask2FormerSemantic', top_k=16),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

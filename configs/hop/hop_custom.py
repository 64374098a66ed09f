# HoP on any VLM with LoRA, on your own table. Set model.base to choose the VLM.
_base_ = '../baselines/custom.py'

model = dict(
    hints=dict(
        affinity=dict(type='DINOv2Affinity'),
        semantic=dict(type='Mask2FormerSemantic', top_k=16),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

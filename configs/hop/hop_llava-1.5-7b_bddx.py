# HoP on LLaVA-1.5-7B, on BDD-X.
_base_ = '../baselines/llava-1.5-7b_bddx.py'

model = dict(
    hints=dict(
        affinity=dict(type='DINOv2Affinity'),
        semantic=dict(type='Mask2FormerSemantic', top_k=16),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

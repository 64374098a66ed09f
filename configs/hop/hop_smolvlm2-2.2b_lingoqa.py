# HoP on SmolVLM2-2.2B, on LingoQA.
_base_ = '../baselines/smolvlm2-2.2b_lingoqa.py'

model = dict(
    hints=dict(
        affinity=dict(type='DINOv2Affinity'),
        semantic=dict(type='Mask2FormerSemantic', top_k=16),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

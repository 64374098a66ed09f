# HoP on SmolVLM-500M, on LingoQA.
_base_ = '../baselines/smolvlm-500m_lingoqa.py'

model = dict(
    hints=dict(
        affinity=dict(type='DINOv2Affinity'),
        semantic=dict(type='Mask2FormerSemantic', top_k=16),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

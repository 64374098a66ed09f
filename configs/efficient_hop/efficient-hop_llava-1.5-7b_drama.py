# Efficient HoP on LLaVA-1.5-7B, on DRAMA.
_base_ = '../baselines/llava-1.5-7b_drama.py'

model = dict(
    hints=dict(
        affinity=dict(
            type='DistilledAffinity', pretrained='work_dirs/affinity_llava-1.5-7b_drama'),
        semantic=dict(
            type='HeadSemantic', pretrained='work_dirs/semantic_llava-1.5-7b_cityscapes', top_k=16),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

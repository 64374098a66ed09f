# HoP on Qwen3-VL-2B with LoRA, on your own table, for one 24 GB GPU.
_base_ = '../baselines/lora_qwen3-vl-2b_custom.py'

model = dict(
    hints=dict(
        affinity=dict(type='DINOv2Affinity'),
        semantic=dict(type='Mask2FormerSemantic', top_k=16),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

_base_ = '../../../configs/baselines/llava-1.5-7b_lingoqa.py'

custom_imports = dict(imports=['projects.a_mof'])

model = dict(
    hints=dict(dinov2=dict(type='DINOv2Affinity', image_size=336)),
    fusion=dict(type='Concatenation'),
    adapter=dict(type='AMoFAdapter', ratio=0.5))

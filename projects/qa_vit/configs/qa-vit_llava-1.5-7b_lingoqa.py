_base_ = '../../../configs/baselines/llava-1.5-7b_lingoqa.py'

custom_imports = dict(imports=['projects.qa_vit'])

model = dict(encoder=dict(type='QAViTEncoder', share=0.5))

_base_ = '../../../configs/hop/hop_smolvlm-500m_lingoqa.py'

custom_imports = dict(imports=['projects.motion_hint'])

model = dict(hints=dict(motion=dict(type='MotionHint', cells=8)))

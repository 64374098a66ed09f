_base_ = '../../../configs/hop/hop_smolvlm-256m_camvid.py'

custom_imports = dict(imports=['projects.example_hint'])

model = dict(hints=dict(colour=dict(type='ColourHint', cells=4)))

# A negative control: random tokens, as many as the oracle has.
_base_ = '../../../configs/hop/hop_smolvlm-256m_camvid.py'

custom_imports = dict(imports=['projects.controls'])

model = dict(hints=dict(affinity=None, semantic=None, question=None, noise=dict(type='NoiseHint')))

# CamVid-QA has no such columns, so give your own table as each ann_file.
_base_ = '../../../configs/hop/hop_smolvlm-256m_camvid.py'

custom_imports = dict(imports=['projects.ego_state_hint'])

# Here in m/s, and in degrees of the steering wheel.
model = dict(hints=dict(ego=dict(type='EgoStateHint', scales=dict(speed=30, steering=450))))

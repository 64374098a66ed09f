# CamVid-QA has no speed or steering columns, so set each ann_file to your own table.
_base_ = '../../../configs/hop/hop_smolvlm-256m_camvid.py'

custom_imports = dict(imports=['projects.ego_state_hint'])

# Here the speed is in m/s, and the steering-wheel angle is in degrees.
model = dict(hints=dict(ego=dict(type='EgoStateHint', scales=dict(speed=30, steering=450))))

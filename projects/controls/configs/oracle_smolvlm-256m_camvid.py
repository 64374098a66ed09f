# A positive control: the only hint is the true labels, including those of the test set.
_base_ = '../../../configs/hop/hop_smolvlm-256m_camvid.py'

custom_imports = dict(imports=['projects.controls'])

model = dict(
    hints=dict(affinity=None, semantic=None, question=None, oracle=dict(type='OracleHint')))

_labelled = dict(dataset=dict(pipeline=[dict(type='LoadFrames'), dict(type='LoadLabelAreas')]))
train_dataloader = _labelled
val_dataloader = _labelled
test_dataloader = _labelled

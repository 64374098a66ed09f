# A positive control: SceneWords describes the true label maps, including those of the test set.
_base_ = '../../../configs/baselines/smolvlm-256m_camvid2.py'

custom_imports = dict(imports=['projects.controls'])

_truth = dict(
    type='ColumnFindings',
    classes=[
        'sky', 'building', 'pole', 'road', 'pavement', 'tree',
        'sign', 'fence', 'car', 'pedestrian', 'cyclist', 'unlabelled',
    ],
    names=dict(unlabelled=None),
    min_area=0.0005)
model = dict(hints=dict(scene=dict(type='SceneWords', sources=dict(truth=_truth))))

_labelled = dict(dataset=dict(pipeline=[dict(type='LoadFrames'), dict(type='NameLabelMap')]))
train_dataloader = _labelled
test_dataloader = _labelled

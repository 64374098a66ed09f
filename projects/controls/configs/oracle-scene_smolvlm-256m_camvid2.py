# A control: the true label maps, told by SceneWords. It reads the test set's label maps too.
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

# Chooses the settings of the `camvid2` study on a held-out drive. It never sees the test split.
_CAMVID = '{{$HOPMM_DATA:data}}/camvid'
_TABLES = [_CAMVID + '/qa_train.jsonl', _CAMVID + '/qa2_train.jsonl']
_ITS_TEACHER = dict(segmenter=dict(pretrained='work_dirs/segmenter_dinov2-small_camvid-held-out'))

seeds = [0]
apart = dict(table=['qa_train', 'qa2_train'])
common = dict(
    train_dataloader=dict(dataset=dict(without_drives=['0006R0'])),
    test_dataloader=dict(dataset=dict(ann_file=_TABLES, drives=['0006R0'])),
)

variants = {
    'Baseline, 5e-5': dict(
        config='smolvlm-256m_camvid2', optim_wrapper=dict(optimizer=dict(lr=5e-5))
    ),
    'Baseline, 2.5e-5': dict(
        config='smolvlm-256m_camvid2', optim_wrapper=dict(optimizer=dict(lr=2.5e-5))
    ),
    'True labels': dict(config='configs/oracle-scene_smolvlm-256m_camvid2.py', control=True),
    'SceneWords': dict(
        config='hop-scene_smolvlm-256m_camvid2',
        model=dict(hints=dict(scene=dict(sources=_ITS_TEACHER))),
    ),
}

# Tunes the settings of the `camvid2` study on a held-out drive, without using the test split.
_CAMVID = '{{$HOPMM_DATA:data}}/camvid'
_TABLES = [_CAMVID + '/qa_train.jsonl', _CAMVID + '/qa2_train.jsonl']
_ITS_TEACHER = dict(segmenter=dict(pretrained='work_dirs/segmenter_dinov2-small_camvid-held-out'))
_BASELINE = 'smolvlm-256m_camvid2'
_ORACLE = 'configs/oracle-scene_smolvlm-256m_camvid2.py'
_BY_16 = dict(
    config=_BASELINE, train_cfg=dict(global_batch_size=16), train_dataloader=dict(batch_size=32)
)

seeds = [0]
apart = dict(table=['qa_train', 'qa2_train'])
common = dict(
    model=dict(list_choices=False),
    test_cfg=dict(choices=False),
    train_dataloader=dict(dataset=dict(without_drives=['0006R0'])),
    test_dataloader=dict(dataset=dict(ann_file=_TABLES, drives=['0006R0'])),
)

variants = {
    'Baseline': _BASELINE,
    'Baseline, batch 16': _BY_16,
    'Baseline, batch 16, half the rate': dict(
        _BY_16, optim_wrapper=dict(optimizer=dict(lr=2.5e-5))
    ),
    'True labels': dict(
        config=_ORACLE, control=True, model=dict(hints=dict(scene=dict(wording=1)))
    ),
    'True labels, wording 2': dict(config=_ORACLE, control=True),
    'SceneWords': dict(
        config='hop-scene_smolvlm-256m_camvid2',
        model=dict(hints=dict(scene=dict(wording=1, sources=_ITS_TEACHER))),
    ),
}

# Tunes the `camvid-generated` study on a held-out drive, without using the test split. First run
# tools/dataset_converters/camvid.py. No generated question has that drive's written wordings.
_CAMVID = '{{$HOPMM_DATA:data}}/camvid'
_TABLES = [_CAMVID + '/qa_train.jsonl', _CAMVID + '/qa2_train.jsonl']
_BASELINE = 'smolvlm-256m_camvid2'
_WORDS = 'efficient-hop-scene_smolvlm-256m_camvid2'

seeds = [0]
common = dict(
    model=dict(list_choices=False),
    test_cfg=dict(choices=['Yes.', 'No.']),
    test_evaluator=dict(metrics=['accuracy', 'auroc']),
    train_dataloader=dict(dataset=dict(without_drives=['0006R0'])),
    test_dataloader=dict(dataset=dict(ann_file=_TABLES, drives=['0006R0'])),
)

variants = {
    'Written, batch 8': _BASELINE,
    'Written, batch 32': dict(
        config=_BASELINE,
        train_cfg=dict(global_batch_size=32),
        optim_wrapper=dict(optimizer=dict(lr=1e-4)),
    ),
    'Written, batch 32, two epochs': dict(
        config=_BASELINE, train_cfg=dict(global_batch_size=32, max_epochs=2)
    ),
    'Generated, words': _WORDS,
}

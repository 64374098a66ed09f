# Can generated questions and a head on SmolVLM-256M's own tower replace written questions? First
# run tools/dataset_converters/camvid.py. This uses the test split, so do not tune on it. Use
# projects/controls/camvid-generated-held-out.py for that.
_CAMVID = '{{$HOPMM_DATA:data}}/camvid'
_WRITTEN = [_CAMVID + '/qa_train.jsonl', _CAMVID + '/qa2_train.jsonl']
_GENERATED = dict(
    train_dataloader=dict(
        batch_size=64, dataset=dict(ann_file='work_dirs/camvid_generated/qa_generated.jsonl')),
    seeds=[0, 1, 2])
_BASELINE = 'smolvlm-256m_camvid2'
_WORDS = 'efficient-hop-scene_smolvlm-256m_camvid2'
_HEADS = dict(
    affinity=dict(type='DistilledAffinity', pretrained='work_dirs/affinity_smolvlm-256m_camvid'),
    semantic=dict(type='HeadSemantic', pretrained='work_dirs/semantic_smolvlm-256m_camvid'))

seeds = [0, 1, 2, 3, 4]
apart = dict(table=['qa_test', 'qa2_test'], drive='Seq05VD')  # training has not seen Seq05VD
keep_checkpoints = False
common = dict(
    model=dict(list_choices=False),
    optim_wrapper=dict(optimizer=dict(lr=1e-4)),
    train_cfg=dict(global_batch_size=32),
    train_dataloader=dict(num_workers=0),
    test_dataloader=dict(num_workers=0),
    test_cfg=dict(choices=['Yes.', 'No.']),  # for CamVid-QA, which names none
    test_evaluator=dict(metrics=['accuracy', 'auroc']))

variants = {
    'Written': _BASELINE,
    'Generated': dict(_GENERATED, config=_BASELINE),
    'Generated, words': _WORDS,
    'Generated, words, then a tenth of the written': dict(
        config=_WORDS,
        after='Generated, words',
        seeds=[0, 1, 2],
        train_dataloader=dict(dataset=dict(ann_file=_WRITTEN, share=0.1)),
        train_cfg=dict(max_epochs=2),
        optim_wrapper=dict(optimizer=dict(lr=3e-5))),
    'Generated, fusion': dict(
        _GENERATED,
        config=_BASELINE,
        model=dict(hints=_HEADS, fusion=dict(type='JointCrossAttention')),
        optim_wrapper=dict(
            paramwise_cfg=dict(custom_keys=dict(fusion=dict(lr_mult=2), hints=dict(lr_mult=2))))),
}

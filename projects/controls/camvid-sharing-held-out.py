# Does `custom` lose accuracy when a clip's questions share a step? It tests on a held-out drive.
_CAMVID = '{{$HOPMM_DATA:data}}/camvid'
_TABLES = dict(
    ann_file=[_CAMVID + '/qa_train.jsonl', _CAMVID + '/qa2_train.jsonl'], name_tables=True
)

seeds = [0, 1, 2]
keep_checkpoints = False
common = dict(
    model=dict(
        base='HuggingFaceTB/SmolVLM-256M-Instruct',
        processor=dict(do_image_splitting=False),
        llm=dict(recompute=False),
        max_new_tokens=8,
    ),
    train_cfg=dict(max_epochs=1),
    train_dataloader=dict(
        num_workers=0, dataset=dict(_TABLES, without_share=0, without_drives=['0006R0'])
    ),
    test_dataloader=dict(batch_size=16, num_workers=0, dataset=dict(_TABLES, drives=['0006R0'])),
    test_evaluator=dict(block=10),
)

variants = {
    'Single questions': dict(
        config='custom', train_dataloader=dict(sampler=dict(type='GlobalBatchSampler'))
    ),
    'Shared clips': 'custom',
    'Four at a time': dict(
        config='custom', train_dataloader=dict(sampler=dict(questions_per_clip=4))
    ),
}

# Checks that training can tell a useful hint from a useless one, without using the test split.
_ORACLE = dict(config='configs/oracle_smolvlm-256m_camvid.py', control=True)
_NOISE = dict(config='configs/noise_smolvlm-256m_camvid.py', control=True)
_BALANCED = dict(fusion=dict(balance=True))
_TABLE = '{{$HOPMM_DATA:data}}/camvid/qa_train.jsonl'

seeds = [0]
common = dict(
    train_dataloader=dict(
        sampler=dict(type='ClipBatchSampler'), dataset=dict(without_drives=['0006R0'])
    ),
    test_dataloader=dict(dataset=dict(ann_file=_TABLE, drives=['0006R0'])),
)

variants = {
    'Baseline': 'smolvlm-256m_camvid',
    'Baseline, at 1e-4': dict(
        config='smolvlm-256m_camvid', optim_wrapper=dict(optimizer=dict(lr=1e-4))
    ),
    'Oracle, balanced': dict(_ORACLE, model=_BALANCED),
    'Oracle, concatenated': dict(_ORACLE, model=dict(fusion=dict(type='Concatenation'))),
    'Oracle, in words': dict(
        _ORACLE, model=dict(fusion=None, hints=dict(oracle=dict(type='OracleWords')))
    ),
    'Noise, balanced': dict(_NOISE, model=_BALANCED),
    'Noise, in words': dict(
        _NOISE, model=dict(fusion=None, hints=dict(noise=dict(type='NoiseWords')))
    ),
    'HoP-plus': 'hop-plus_smolvlm-256m_camvid',
}

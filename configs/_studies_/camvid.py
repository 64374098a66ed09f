# Do hints help SmolVLM-256M on CamVid-QA? This uses the test split, so do not tune on it.
_BASELINE = 'smolvlm-256m_camvid'
_PLUS = 'hop-plus_smolvlm-256m_camvid'
_QUARTER = dict(dataset=dict(share=0.25))

seeds = [0, 1, 2]
apart = dict(drive='Seq05VD')  # the one drive that training has not seen
common = dict(
    config='hop_smolvlm-256m_camvid',
    # All variants use this sampler, though it only speeds up those without the Question hint.
    train_dataloader=dict(sampler=dict(type='ClipBatchSampler')))

variants = {
    'Baseline': dict(config=_BASELINE, curve='Baseline'),
    'HoP-plus': dict(config=_PLUS, curve='HoP-plus'),
    'HoP': dict(curve='HoP'),
    'Efficient HoP': 'efficient-hop_smolvlm-256m_camvid',
    'Fusion, no hints': dict(model=dict(hints=dict(affinity=None, semantic=None, question=None))),
    'Affinity alone': dict(model=dict(hints=dict(semantic=None, question=None))),
    'Semantic alone': dict(model=dict(hints=dict(affinity=None, question=None))),
    'Question alone': dict(model=dict(hints=dict(affinity=None, semantic=None))),
    'No Question hint': 'hop-as_smolvlm-256m_camvid',
    'Concatenation': dict(model=dict(fusion=dict(type='Concatenation'))),
    'Self-cross': dict(model=dict(fusion=dict(type='SelfCrossAttention'))),
    'Parallel': dict(model=dict(fusion=dict(type='ParallelCrossAttention'))),
    'Sequential': dict(model=dict(fusion=dict(type='SequentialCrossAttention'))),
    'Baseline, 25%': dict(config=_BASELINE, curve='Baseline', train_dataloader=_QUARTER),
    'HoP-plus, 25%': dict(config=_PLUS, curve='HoP-plus', train_dataloader=_QUARTER),
    'HoP, 25%': dict(curve='HoP', train_dataloader=_QUARTER),
}

# Efficient HoP on SmolVLM-256M, on CamVid-QA.
_base_ = '../hop/hop_smolvlm-256m_camvid.py'

model = dict(
    hints=dict(
        affinity=dict(
            _delete_=True,
            type='DistilledAffinity',
            pretrained='work_dirs/affinity_smolvlm-256m_camvid'),
        semantic=dict(
            _delete_=True,
            type='HeadSemantic',
            pretrained='work_dirs/semantic_smolvlm-256m_camvid',
            top_k=16)))

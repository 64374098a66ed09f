# Not yet trained: the hint of hop-plus_smolvlm-256m_camvid, on SmolVLM2-2.2B and LingoQA.
_base_ = '../baselines/smolvlm2-2.2b_lingoqa.py'

model = dict(hints=dict(words=dict(type='DETRWords')))

# Not yet trained: the hint of hop-plus_smolvlm-256m_camvid, on SmolVLM-500M and LingoQA.
_base_ = '../baselines/smolvlm-500m_lingoqa.py'

model = dict(hints=dict(words=dict(type='DETRWords')))

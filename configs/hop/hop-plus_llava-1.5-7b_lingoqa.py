# Not yet trained: the hint of hop-plus_smolvlm-256m_camvid, on LLaVA-1.5-7B and LingoQA.
_base_ = '../baselines/llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(words=dict(type='DETRWords')))

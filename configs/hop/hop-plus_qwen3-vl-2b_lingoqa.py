# Not yet trained: the hint of hop-plus_smolvlm-256m_camvid, on Qwen3-VL-2B and LingoQA.
_base_ = '../baselines/qwen3-vl-2b_lingoqa.py'

model = dict(hints=dict(words=dict(type='DETRWords')))

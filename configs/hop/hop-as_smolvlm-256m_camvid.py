# Without the Question hint, nothing before the LLM reads the question, so a clip's questions share
# the fusion and the prefill.
_base_ = 'hop_smolvlm-256m_camvid.py'

model = dict(hints=dict(question=None))

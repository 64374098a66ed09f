# The Question hint from CLIP's text encoder.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(question=dict(type='CLIPQuestion')))

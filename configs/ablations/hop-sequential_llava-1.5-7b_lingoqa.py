# Sequential fusion, as the paper prints it.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(fusion=dict(type='SequentialCrossAttention'))

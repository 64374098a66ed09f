# All three hints, without the label embedding.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(semantic=dict(label_embedding=False)))

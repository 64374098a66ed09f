# The Semantic and Question hints, without the label embedding.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(affinity=None, semantic=dict(label_embedding=False)))

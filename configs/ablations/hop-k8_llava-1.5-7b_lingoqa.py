# 8 Semantic queries in place of 16.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(semantic=dict(top_k=8)))

# The Affinity hint alone.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(semantic=None, question=None))

# The Affinity hint alone, as a similarity matrix.
_base_ = 'hop-a_llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(affinity=dict(similarity=True)))

# The Semantic hint from GroundingDINO.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(hints=dict(semantic=dict(_delete_=True, type='GroundingDINOSemantic', top_k=16)))

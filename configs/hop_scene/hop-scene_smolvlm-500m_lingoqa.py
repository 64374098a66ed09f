# SmolVLM-500M on LingoQA, plus the findings of the paper's Mask2Former as text.
_base_ = '../baselines/smolvlm-500m_lingoqa.py'

_mask2former = dict(
    type='HFSegmenter', processor=dict(size=dict(shortest_edge=512, longest_edge=1024)))
model = dict(hints=dict(scene=dict(type='SceneWords', sources=dict(mask2former=_mask2former))))

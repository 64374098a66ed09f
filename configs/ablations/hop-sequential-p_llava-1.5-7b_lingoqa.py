# Sequential fusion that attends to [P, hint], as the paper's GFLOPs imply.
_base_ = 'hop-sequential_llava-1.5-7b_lingoqa.py'

model = dict(fusion=dict(attend_to_visual=True))

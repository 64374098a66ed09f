# The baseline on 50% of LingoQA's training clips.
_base_ = '../baselines/llava-1.5-7b_lingoqa.py'

train_dataloader = dict(dataset=dict(share=0.5))

# Stage 1: DINOv2-large distilled onto LLaVA's encoder, on BDD-X's frames.
_base_ = 'affinity_llava-1.5-7b_lingoqa.py'

model = dict(video=dict(num_frames=8))

_bddx = '{{$HOPMM_DATA:data}}/bddx'
train_dataloader = dict(dataset=dict(ann_file=_bddx + '/train.jsonl'))
test_dataloader = dict(dataset=dict(ann_file=_bddx + '/val.jsonl'))

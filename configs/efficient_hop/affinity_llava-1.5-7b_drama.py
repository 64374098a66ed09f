# Stage 1: DINOv2-large distilled onto LLaVA's encoder, on DRAMA's frames.
_base_ = 'affinity_llava-1.5-7b_lingoqa.py'

_drama = '{{$HOPMM_DATA:data}}/drama/integrated_output_v2.json'
train_dataloader = dict(dataset=dict(ann_file=_drama, split='train'))
test_dataloader = dict(dataset=dict(ann_file=_drama, split='val'))

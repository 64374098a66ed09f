# Any VLM with LoRA, on a table from `hopmm data generate`, plus words from a head on its own tower.
# Set model.base to choose the VLM; see docs/from-annotations.md.
_base_ = ['../baselines/custom.py', '../_base_/schedules/own_head.py']

_head = dict(type='HeadSegmenter', min_score=0.4, min_area=0.001)
model = dict(
    hints=dict(scene=dict(type='SceneWords', sources=dict(head=_head))),
    list_choices=False)  # it will be asked without choices, so it learns without them

_generated = dict(ann_file='{{$HOPMM_DATA:data}}/custom/generated.jsonl')
# A frame's 16 questions share one prefill, and a step holds two frames.
train_dataloader = dict(
    batch_size=16, sampler=dict(type='ClipBatchSampler', whole_clips=True), dataset=_generated)
val_dataloader = dict(dataset=_generated)
train_cfg = dict(max_epochs=1, global_batch_size=32)

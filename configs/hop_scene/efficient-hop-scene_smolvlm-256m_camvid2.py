# The head of efficient-hop-scene_custom, on questions from tools/dataset_converters/camvid.py.
_base_ = ['../baselines/smolvlm-256m_camvid2.py', '../_base_/schedules/own_head.py']

_head = dict(type='HeadSegmenter', min_score=0.4, min_area=0.001)
model = dict(
    hints=dict(scene=dict(type='SceneWords', sources=dict(head=_head))), list_choices=False)

train_dataloader = dict(
    batch_size=64,  # a whole step, so that no frame is prefilled twice
    dataset=dict(ann_file='work_dirs/camvid_generated/qa_generated.jsonl'))
train_cfg = dict(global_batch_size=32)
optim_wrapper = dict(optimizer=dict(lr=1e-4))

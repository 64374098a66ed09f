# The teacher for a quarter of the training frames. It sees only those that the questions show.
_base_ = 'segmenter_dinov2-small_camvid.py'

_camvid = '{{$HOPMM_DATA:data}}/camvid'
_questions = dict(
    ann_file=[_camvid + '/qa_train.jsonl', _camvid + '/qa2_train.jsonl'], share=0.25, share_seed=0)
train_dataloader = dict(dataset=dict(frames_of=_questions))

# The segmenter for runs on 25% of the training set. It trains only on those questions' frames.
_base_ = 'segmenter_dinov2-small_camvid.py'

_camvid = '{{$HOPMM_DATA:data}}/camvid'
_questions = dict(
    ann_file=[_camvid + '/qa_train.jsonl', _camvid + '/qa2_train.jsonl'], share=0.25, share_seed=0)
train_dataloader = dict(dataset=dict(frames_of=_questions))

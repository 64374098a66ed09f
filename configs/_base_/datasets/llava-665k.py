_llava_data = '{{$HOPMM_DATA:data}}/llava'

train_dataloader = dict(
    batch_size=8,
    num_workers=4,
    dataset=dict(
        type='QADataset',
        ann_file=_llava_data + '/llava_v1_5_mix665k.json',
        media_root=_llava_data + '/665k'))

_llava_data = '{{$HOPMM_DATA:data}}/llava'

train_dataloader = dict(
    batch_size=16,
    num_workers=4,
    dataset=dict(
        type='QADataset',
        ann_file=_llava_data + '/blip_laion_cc_sbu_558k.json',
        media_root=_llava_data + '/558k'))

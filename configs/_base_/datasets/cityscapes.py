# Mask2Former's augmentation. tools/dataset_converters/cityscapes.py makes the label maps.
_cityscapes = dict(type='mmseg.CityscapesDataset', data_root='{{$HOPMM_DATA:data}}/cityscapes')
_load = [dict(type='LoadImageFromFile'), dict(type='mmseg.LoadAnnotations')]
_pack = dict(type='mmseg.PackSegInputs')

train_dataloader = dict(
    batch_size=2,  # per GPU; 8 GPUs give Mask2Former's batch size of 16
    num_workers=2,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        _cityscapes,
        data_prefix=dict(img_path='leftImg8bit/train', seg_map_path='gtFine/train'),
        pipeline=[
            *_load,
            dict(
                type='RandomChoiceResize',
                scales=[1024 * tenths // 10 for tenths in range(5, 21)],
                resize_type='mmseg.ResizeShortestEdge',
                max_size=4096),
            dict(type='mmseg.RandomCrop', crop_size=(512, 1024), cat_max_ratio=0.75),
            dict(type='RandomFlip', prob=0.5),
            dict(type='mmseg.PhotoMetricDistortion'),
            _pack,
        ]))
# Evaluation uses whole frames, which the encoder resizes as it does inside HoP.
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        _cityscapes,
        data_prefix=dict(img_path='leftImg8bit/val', seg_map_path='gtFine/val'),
        pipeline=[*_load, _pack]))
val_evaluator = test_evaluator = dict(type='mmseg.IoUMetric')

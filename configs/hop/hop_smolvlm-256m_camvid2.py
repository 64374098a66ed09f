# The baseline, plus the three hints through the paper's Joint fusion.
_base_ = '../baselines/smolvlm-256m_camvid2.py'

model = dict(
    hints=dict(
        # 448 pixels are 32 x 32 patches, the encoder's own grid.
        affinity=dict(type='DINOv2Affinity', pretrained='facebook/dinov2-small', image_size=448),
        semantic=dict(
            type='DETRSemantic',
            pretrained='facebook/detr-resnet-50',
            top_k=16,
            image_size=(600, 800)),
        question=dict(type='LLMQuestion')),
    fusion=dict(type='JointCrossAttention'))

# The new parts are trained from scratch, so they get a higher learning rate, 2e-4.
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(fusion=dict(lr_mult=4), hints=dict(lr_mult=4))))
# With the Question hint, a frame's questions cannot share tokens, so the micro-batch is smaller.
train_dataloader = dict(batch_size=8)

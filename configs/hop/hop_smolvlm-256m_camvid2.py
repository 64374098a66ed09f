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

# The new parts start from nothing, so they learn faster: 2e-4.
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(fusion=dict(lr_mult=4), hints=dict(lr_mult=4))))
# The Question hint keeps a frame's questions from sharing their tokens, so a pass takes fewer.
train_dataloader = dict(batch_size=8)

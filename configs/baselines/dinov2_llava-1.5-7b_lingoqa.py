# LLaVA-1.5-7B with DINOv2 in place of CLIP, on LingoQA.
# LLaVA's adapter was trained on CLIP, so this one is initialised randomly. The paper does not say
# how it initialised its own.
_base_ = 'llava-1.5-7b_lingoqa.py'

model = dict(encoder=dict(_delete_=True, type='DINOv2Encoder'), adapter=dict(pretrained=None))

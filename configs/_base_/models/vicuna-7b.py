# LLaVA's encoder before Vicuna-7B, with an adapter that configs/llava_stages/ has yet to train.
_base_ = 'llava-1.5-7b.py'

model = dict(
    adapter=dict(pretrained=None),
    llm=dict(pretrained='lmsys/vicuna-7b-v1.5', template='vicuna_v1'))

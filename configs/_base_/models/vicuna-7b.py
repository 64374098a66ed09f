# LLaVA's encoder with Vicuna-7B. Train the adapter first, with configs/llava_stages/.
_base_ = 'llava-1.5-7b.py'

model = dict(
    adapter=dict(pretrained=None),
    llm=dict(pretrained='lmsys/vicuna-7b-v1.5', template='vicuna_v1'))

# LLaVA's encoder before Qwen2.5-3B, with an adapter that configs/llava_stages/ has yet to train.
_base_ = 'llava-1.5-7b.py'

model = dict(
    adapter=dict(pretrained=None),
    llm=dict(pretrained='Qwen/Qwen2.5-3B-Instruct', template='qwen2.5'))

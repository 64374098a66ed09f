# LLaVA's encoder before Qwen2-0.5B, with an adapter that configs/llava_stages/ has yet to train.
_base_ = 'llava-1.5-7b.py'

model = dict(
    adapter=dict(pretrained=None),
    llm=dict(pretrained='Qwen/Qwen2-0.5B-Instruct', template='qwen2'))

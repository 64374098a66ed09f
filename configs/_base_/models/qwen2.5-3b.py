# LLaVA's encoder with Qwen2.5-3B. Train the adapter first, with configs/llava_stages/.
_base_ = 'llava-1.5-7b.py'

model = dict(
    adapter=dict(pretrained=None),
    llm=dict(pretrained='Qwen/Qwen2.5-3B-Instruct', template='qwen2.5'))

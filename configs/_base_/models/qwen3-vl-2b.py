_qwen = 'Qwen/Qwen3-VL-2B-Instruct'

model = dict(
    type='HoP',
    # At most 512 tokens per frame for the LLM, and four times as many for the fusion.
    encoder=dict(type='Qwen3VLEncoder', pretrained=_qwen, max_pixels=512 * 32 * 32),
    adapter=dict(type='PatchMergerAdapter', pretrained=_qwen),
    llm=dict(type='Qwen3VLLM', pretrained=_qwen, recompute=True))
model_wrapper_cfg = dict(type='FSDP2')

model = dict(
    type='HoP',
    base='Qwen/Qwen3-VL-2B-Instruct',
    # From 64 to 512 tokens per frame for the LLM, and four times as many for the fusion.
    processor=dict(size=dict(shortest_edge=64 * 32 * 32, longest_edge=512 * 32 * 32)),
    llm=dict(recompute=True))
model_wrapper_cfg = dict(type='FSDP2')

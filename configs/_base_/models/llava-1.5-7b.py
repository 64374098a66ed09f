_llava = 'llava-hf/llava-1.5-7b-hf'

model = dict(
    type='HoP',
    encoder=dict(type='CLIPEncoder', pretrained=_llava, layer=-2),
    adapter=dict(type='MLPAdapter', pretrained=_llava),
    llm=dict(type='HFCausalLM', pretrained=_llava, template='vicuna_v1', recompute=True))
model_wrapper_cfg = dict(type='FSDP2')

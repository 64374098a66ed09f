_base_ = 'smolvlm-256m.py'

_smolvlm_name = 'HuggingFaceTB/SmolVLM2-2.2B-Instruct'
model = dict(
    encoder=dict(pretrained=_smolvlm_name),
    adapter=dict(pretrained=_smolvlm_name),
    llm=dict(pretrained=_smolvlm_name))
model_wrapper_cfg = dict(type='FSDP2')

_base_ = 'smolvlm-256m.py'

_smolvlm_name = 'HuggingFaceTB/SmolVLM-500M-Instruct'
model = dict(
    encoder=dict(pretrained=_smolvlm_name),
    adapter=dict(pretrained=_smolvlm_name),
    llm=dict(pretrained=_smolvlm_name))

_smolvlm = 'HuggingFaceTB/SmolVLM-256M-Instruct'

model = dict(
    type='HoP',
    encoder=dict(type='SigLIPEncoder', pretrained=_smolvlm),
    adapter=dict(type='PixelShuffleAdapter', pretrained=_smolvlm),
    llm=dict(type='HFCausalLM', pretrained=_smolvlm, freeze_embeddings=True))

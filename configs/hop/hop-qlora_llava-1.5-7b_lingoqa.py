# HoP on LLaVA-1.5-7B with QLoRA, on LingoQA, for one 24 GB GPU.
_base_ = 'hop_llava-1.5-7b_lingoqa.py'

model = dict(llm=dict(lora=dict(r=16, lora_alpha=32, lora_dropout=0.05), quantize='nf4'))
model_wrapper_cfg = None  # too few parameters are trained for sharding to help

train_dataloader = dict(batch_size=1)
test_dataloader = dict(batch_size=2)
# The pretrained adapter is fully fine-tuned, so it gets a lower learning rate, 2e-5.
optim_wrapper = dict(
    optimizer=dict(lr=2e-4), paramwise_cfg=dict(custom_keys={'adapter.': dict(lr_mult=0.1)}))

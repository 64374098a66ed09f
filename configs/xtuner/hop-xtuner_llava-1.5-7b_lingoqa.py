# HoP on LLaVA-1.5-7B, on LingoQA, through `xtuner train --deepspeed`.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

custom_imports = dict(imports=['hopmm.engine.xtuner'])
_scope_ = 'hopmm'
runner_type = 'FlexibleRunner'
optim_wrapper = dict(type='OptimWrapper')  # xtuner reads this key

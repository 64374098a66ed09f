"""xtuner asks `torch.cpu` whether it has bf16, which only `torch.cuda` can be asked. And mmengine
registers DeepSpeed's 1-bit optimizers, which DeepSpeed has dropped and hopmm does not use.

Can go when xtuner runs on CPUs, with an mmengine that knows today's DeepSpeed.
"""

import torch
from mmengine._strategy import deepspeed as strategy


def mend_xtuner() -> None:
    vars(torch.cpu).setdefault('is_bf16_supported', lambda: True)
    strategy.register_deepspeed_optimizers = list

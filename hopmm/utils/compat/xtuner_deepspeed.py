"""Lets xtuner run on a CPU, and with a current DeepSpeed.

xtuner calls `torch.cpu.is_bf16_supported`, which only `torch.cuda` has. mmengine registers
DeepSpeed's 1-bit optimizers, which DeepSpeed has dropped and hopmm does not use.

Can be removed when xtuner runs on CPUs, with an mmengine that supports a current DeepSpeed.
"""

import torch
from mmengine._strategy import deepspeed as strategy


def mend_xtuner() -> None:
    vars(torch.cpu).setdefault('is_bf16_supported', lambda: True)
    strategy.register_deepspeed_optimizers = list

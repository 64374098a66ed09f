"""xtuner asks `torch.cpu` whether it has bf16, which only `torch.cuda` can be asked.

Can go when xtuner runs DeepSpeed on CPUs.
"""

import torch


def allow_cpus() -> None:
    vars(torch.cpu).setdefault('is_bf16_supported', lambda: True)

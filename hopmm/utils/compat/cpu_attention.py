"""PyTorch's CPU attention kernel also gives each query's log-sum-exp, but only by a private name.

Can be removed when `scaled_dot_product_attention` returns that.
"""

import torch
from torch import Tensor


def attend_with_mass(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> tuple[Tensor, ...]:
    """Returns the attention output and each query's log-sum-exp, in fp32 and without gradients."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(
        query.float(), key.float(), value.float(), attn_mask=None if bias is None else bias.float()
    )
